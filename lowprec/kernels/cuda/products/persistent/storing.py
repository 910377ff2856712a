"""From a tile's totals to the product, and each warp's role."""

STORE = r"""
// The blocks that split the length each add up some teams' totals, always in the same order.
// Returns whether this warp has the result.
inline bool gather_split(Sums& sums) {
    auto& stored = sums.shared.sums;
    sync_threads<WORKERS>();
    #pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++) {
        const float* own = sums.totals[eight];
        stored[eight][threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
    sync_threads<WORKERS, SPLIT>();
    if (sums.warp / (TEAM / 32) % SPLIT != blockIdx.x % SPLIT) return false;
    each_of<float>(sums.totals, [](float& total) { total = 0; });
    #pragma unroll
    for (int i = 0; i < SPLIT * EIGHTS; i++) {
        float4 four = *in_block<SPLIT>(i % SPLIT, &stored[i / SPLIT][threadIdx.x]);
        float* own = sums.totals[i / SPLIT];
        own[0] += four.x, own[1] += four.y, own[2] += four.z, own[3] += four.w;
    }
    return true;
}

// 16-bit values pass through shared memory, so that each lane stores 16 bytes of one token.
inline void store_gathered(Sums& sums, u16* array, i64 pitch) {
    constexpr int PIECES = TURNED ? TEAM / 16 : CHUNK / 8;  // Of each token in a chunk.
    constexpr Dtype TYPE = GATHERS_OUTPUT ? OUTPUT : BFLOAT16;
    const Work& work = sums.summary.work;
    u32 lane = sums.lane, member = threadIdx.x % TEAM, team = sums.warp / (TEAM / 32);
    auto piece = [&](u32 number) { return sums.shared.outgoing[team] + (number ^ number / 8 % 8); };
    auto in_order = [&](u32 number) {
        Words<4> own = *piece(number);
        for (int i = 0; i < 4 * ACROSS_ROWS; i++) {  // Each of four pieces has every fourth row.
            auto word = [&](int j) { return piece(number / 4 * 4 + j)->words[number % 4]; };
            own.words[i] =
                __byte_perm(word(i % 2 * 2), word(i % 2 * 2 + 1), 0x5410 + i / 2 * 0x2222);
        }
        return own;
    };
    auto meet = [&] { TEAM == 32 ? __syncwarp() : await_barrier<TEAM>(team); };
    int above = team * (TEAM / 2);  // Tall lines before the team's.
    int own_token = member / PIECES + (TURNED ? 0 : above);
    int own_row = member % PIECES * 8 + (TURNED ? above : 0);
    int tokens = (TURNED ? work.wide : work.tall).count - own_token;
    int rows = (TURNED ? work.tall : work.wide).count - own_row;
    array += work.first_output + own_token * pitch + own_row;
    #pragma unroll
    for (int chunk = 0; chunk < WIDE; chunk += CHUNK) {
        u32 words[CHUNK / 16][4];
        #pragma unroll
        for (int i = 0; i < CHUNK / 4; i++) {
            const float* two = sums.totals[chunk / 8 + i / 2] + i % 2 * 2;
            words[i / 4][i % 4] = round_pair<TYPE, false>(two[0], two[1]);
        }
        meet();
        #pragma unroll
        for (int i = 0; i < CHUNK / 16; i++) {
            u32 tall = member / 32 * 2 + lane / 8 % 2, wide = 2 * i + lane / 16;  // In eights.
            u32 token = 8 * (TURNED ? wide : tall) + lane % 8;
            store_matrices<TURNED>(piece(token * PIECES + (TURNED ? tall : wide)), words[i]);
        }
        meet();
        Words<4> pieces[CHUNK / 16];
        #pragma unroll
        for (int i = 0; i < CHUNK / 16; i++) pieces[i] = in_order(TEAM * i + member);
        #pragma unroll
        for (int i = 0; i < CHUNK / 16; i++) {
            int token = TEAM * i / PIECES + (TURNED ? chunk : 0), row = TURNED ? 0 : chunk;
            if (token < tokens && row < rows)
                store_past_cache(array + token * pitch + row, pieces[i]);
        }
    }
}

inline void store(Sums& sums, const Product& product) {
    const Work& work = sums.summary.work;
    if (BIAS >= 0)
        sums.each_total([&](float& total, Spot spot) {
            const float* biases = sums.summary.biases;
            total += TURNED ? biases[sums.line + spot.tall()] : sums.of_wide_line(biases, spot);
        });
    u8* array = product.operands.array<u8>(PRODUCT);
    if constexpr (GATHERS_OUTPUT) return store_gathered(sums, (u16*)array, product.rows);
    i64 tall_step = TURNED ? 1 : product.rows, wide_step = TURNED ? product.rows : 1;
    i64 first = work.first_output + sums.line * tall_step + sums.column * wide_step;
    int tall_count = work.tall.count - sums.line, wide_count = work.wide.count - sums.column;
    sums.each_total([&](float& total, Spot spot) {
        if (spot.tall() >= tall_count || spot.wide() >= wide_count) return;
        i64 index = first + spot.tall() * tall_step + spot.wide() * wide_step;
        if (!PRODUCT_ALIGNED || TURNED) write_value(array, index, total);
        else if (!spot.second) *(float2*)((float*)array + index) = {total, (&total)[1]};
    });
}

template <typename OwnSums> inline void work(Shared& shared, const Arguments& arguments, u32 warp) {
    Turn<STAGES> stage;
    // By a shuffle, so that it stays in a register and is not read anew for every stage.
    u32 lane = __shfl_sync(ALL_LANES, threadIdx.x % 32, threadIdx.x % 32);
    if (warp >= 4) pass_turn(warp);
    await_earlier_kernel();
    #pragma unroll 1
    for (Turn<2> turn;; turn.advance()) {
        const Summary& summary = shared.summaries[turn.place];
        shared.described[turn.place].await(turn.parity);
        int start = __shfl_sync(ALL_LANES, summary.work.start, 0);
        int end = __shfl_sync(ALL_LANES, summary.work.end, 0);
        if (end < 0) break;
        OwnSums sums = {{shared, summary, stage, warp, lane}};
        sums.add_all(start, end);
        if (SPLIT == 1 || gather_split(sums)) store(sums, arguments.product);
        if (SPLIT > 1) break;
        arrive_together(shared.finished[turn.place]);
    }
    if (warp < 4) await_turn(warp);
    if (CLUSTER > 1) sync_threads<WORKERS, CLUSTER>();  // A block's memory goes when it ends.
}

// With a SPLIT, there is a cluster for each tile, since the sums take the place of the stages.
template <typename OwnSums> inline void take_role(const Arguments& arguments) {
    static_assert(SPLIT == 1 || !DIVIDES_TOKENS, "only the device knows the count of tiles");
    extern __shared__ Shared memory[];
    Shared& shared = *memory;
    admit_next_kernel();
    if (u32 place = threadIdx.x; place < STAGES) {
        shared.filled[place].expect(1 + IS_HELPED * HELPERS / 32 * ARRIVING_LANES);
        shared.emptied[place].expect(WORKERS / 32 * (ARRIVING_LANES + SHARERS - 1));
        if (place < 2) shared.described[place].expect(HELPERS / 32 * ARRIVING_LANES);
        if (place < 2) shared.finished[place].expect(WORKERS / 32 * ARRIVING_LANES);
        publish_to_products();
    }
    sync_threads<THREADS, SHARERS>();
    u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp < WORKERS / 32) {
        take_registers<WORKER_REGISTERS>();
        work<OwnSums>(shared, arguments, warp);
    } else {
        keep_registers<FEEDER_REGISTERS>();
        if (warp < (WORKERS + HELPERS) / 32) help(shared, arguments);
        else start_copies(shared, arguments);
    }
}
"""
