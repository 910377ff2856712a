"""The last four warps. One starts tensor copies, and three helpers bring everything else."""

FEED = r"""
inline void start_copies(Shared& shared, const Arguments& arguments) {
    constexpr int TALL_BYTES = IS_TALL_MAPPED * sizeof(Stage::tall), SHARE = WIDE / SHARERS;
    constexpr int WIDE_BYTES = IS_WIDE_MAPPED * sizeof(Stage::wide);
    bool leads = threadIdx.x % 32 == 0, has_waited = OFFSETS >= 0;
    if (leads && IS_TALL_MAPPED) arguments.tall_map.prepare();
    if (leads && IS_WIDE_MAPPED) arguments.wide_map.prepare();
    if (has_waited) await_earlier_kernel();
    Turn<STAGES> turn;
    each_work(arguments.product, [&](const Work& work, const Tile&) {
        int above = ACROSS_ROWS ? work.matrix * arguments.product.length : 0;
        auto byte = [&](int at) {
            return (ACROSS_ROWS ? work.tall.first : at) / 8 * Tall::CODE_BITS;
        };
        auto line = [&](int at) { return ACROSS_ROWS ? above + at : work.tall.first; };
        // While an earlier kernel ends, the first stages' weights can come as far as the L2 cache.
        if (int at = work.start + threadIdx.x % 32 * DEPTH; TURNED && IS_TALL_MAPPED && !has_waited)
            if (at < min(work.end, work.start + STAGES * DEPTH))
                arguments.tall_map.fetch_to_cache(byte(at), line(at));
        if (!has_waited) await_earlier_kernel(), has_waited = true;
        int own = blockIdx.x % SHARERS * SHARE;
        #pragma unroll 1
        for (int at = work.first_stage(); at < work.end; at += DEPTH, turn.advance()) {
            Stage& stage = shared.stages[turn.place];
            Gate& filled = shared.filled[turn.place];
            shared.emptied[turn.place].await(turn.parity ^ 1);
            if (is_elected()) {
                filled.arrive_expecting(TALL_BYTES + WIDE_BYTES);
                if (IS_TALL_MAPPED)
                    arguments.tall_map.copy_later<1>(&stage.tall, byte(at), line(at), filled);
                if (IS_WIDE_MAPPED)
                    arguments.wide_map.copy_later<SHARERS>(stage.wide.bytes + own * LINE_BYTES,
                                                           at / 8 * WIDE_BITS,
                                                           work.wide.first + own, filled);
            }
            __syncwarp();
        }
    });
}

// The helpers take COUNT places between them. `visit` is given each of a helper's turns and places.
template <int COUNT, typename Visit> inline void each_place(Visit visit) {
    int helper = threadIdx.x - WORKERS;
    #pragma unroll
    for (int turn = 0; turn * HELPERS < COUNT; turn++)
        if ((turn + 1) * HELPERS <= COUNT || turn * HELPERS + helper < COUNT)
            visit(turn, turn * HELPERS + helper);
}

template <int ALIGNMENT, int COUNT, int LENGTH, int CODE_BITS, typename F>
inline void copy_lines(Box<COUNT, LENGTH, CODE_BITS>& box, const F& factor, Lines lines,
                       int position) {
    constexpr int PIECES = Box<COUNT, LENGTH, CODE_BITS>::PIECES;
    #pragma unroll 1
    for (u32 i = threadIdx.x - WORKERS; i < min(lines.count, COUNT) * PIECES; i += HELPERS) {
        int line = i / PIECES, byte = position / 8 * CODE_BITS + i % PIECES * 16;
        copy_part<16, ALIGNMENT>(box.piece(line, i % PIECES),
                                 factor.codes(0, lines.first + line) + byte,
                                 (int)factor.extent.line_bytes - byte);
    }
}

constexpr int turns_for(int count) { return (count + HELPERS - 1) / HELPERS; }

constexpr int TALL_READS = FOLDS ? DEPTH / STEP : SPANS;
constexpr int WIDE_SCALES = IS_WIDE_BLOCKED * WIDE / WIDE_HEIGHT;
// The scales of a batch of stages are read together, so that they wait for memory only once.
constexpr int LOADS = turns_for(TALL_SCALES) * (TALL_WORDS ? 1 : TALL_READS) +
                      turns_for(WIDE_SCALES) * (WIDE_WORDS ? 1 : SPANS);
constexpr int BATCH =
    !IS_MAPPED || LOADS > 10 ? 1 : LOADS > 5 ? 2 : LOADS > 2 || STAGES < 8 ? 4 : 8;

// A helper's share of COUNT scales, HEIGHT lines apart, of which it needs READS in each stage.
// Where those are one aligned word, a load may bring those of WORDS stages. Otherwise that is 0.
template <typename F, int COUNT, int HEIGHT, int READS, int WORDS> struct ScaleReader {
    static constexpr int TURNS = turns_for(COUNT) + !COUNT, AT_ONCE = WORDS > BATCH ? BATCH : WORDS;
    F factor;
    const Work& work;
    u32 firsts[TURNS];  // The first scale of each line, or across the rows each place's block.
    alignas(16) u32 loaded[TURNS][WORDS ? 1 : READS][BATCH];

    ScaleReader(F factor, const Work& work, Lines lines) : factor(factor), work(work) {
        each_place<COUNT>([&](int turn, int place) {
            if (!ACROSS_ROWS) firsts[turn] = factor.first_scale(lines.at(place * HEIGHT));
            else firsts[turn] = lines.at(place / DEPTH * TALL_HEIGHT) / (GROUP + !GROUP);
        });
    }

    // Outside the work, codes are zeros. They take a scale from within, so no other's NaN gets in.
    u32 position(int at, int read) const { return work.nearest(at + read * (DEPTH / READS)); }

    void load_batch(int at) {
        each_place<COUNT>([&](int turn, int place) {
            #pragma unroll
            for (int stage = 0; stage < BATCH; stage += WORDS ? AT_ONCE : 1) {
                if constexpr (ACROSS_ROWS) {
                    u32 line = work.nearest(at + stage * DEPTH + place % DEPTH);
                    u32 index = factor.scale_index(work.matrix, line, firsts[turn]);
                    loaded[turn][0][stage] = factor.stored_scale(index);
                } else if constexpr (WORDS) {
                    u32 word = position(at + stage * DEPTH, 0) / (DEPTH * AT_ONCE) * AT_ONCE;
                    u32 index = firsts[turn] + factor.scale_index(0, 0, word * 4 / F::SCALE_SIZE);
                    *(Words<AT_ONCE>*)&loaded[turn][0][stage] =
                        *(const Words<AT_ONCE>*)(factor.scales() + (u64)index * F::SCALE_SIZE);
                } else {
                    for (int read = 0; read < READS; read++) {
                        u32 own = position(at + stage * DEPTH, read);
                        loaded[turn][read][stage] =
                            factor.stored_scale(factor.scale_at(firsts[turn], own));
                    }
                }
            }
        });
    }

    // In the batch's stage that starts at `at`.
    u32 stored(int turn, int stage, int at, int read) const {
        u32 word = loaded[turn][WORDS ? 0 : read][stage];
        if (!WORDS || F::SCALE_SIZE == 4) return word;
        u32 group = position(at, read) % DEPTH / (DEPTH * F::SCALE_SIZE / 4);
        return word >> 8 * F::SCALE_SIZE * group & ((1ull << 8 * F::SCALE_SIZE) - 1);
    }

    // The same for all four, if they are bytes.
    u32 stored_four(int turn, int stage, int at) const {
        if (WORDS && at >= work.start && at + DEPTH <= work.end) return loaded[turn][0][stage];
        u32 four = 0;
        #pragma unroll(WORDS ? 1 : 4)
        for (int read = 0; read < 4; read++) four |= stored(turn, stage, at, read) << 8 * read;
        return four;
    }
};
using TallReader = ScaleReader<Tall, TALL_SCALES, 1, TALL_READS, TALL_WORDS>;
using WideReader = ScaleReader<Wide, WIDE_SCALES, WIDE_HEIGHT, SPANS, WIDE_WORDS>;

u16 step_across(u32 stored);  // It is `dense` that knows how.

// These two return whether any scale is extreme.
inline bool write_tall_scales(StageScales& scales, const TallReader& reader, int stage, int at) {
    bool is_extreme = false;
    each_place<TALL_SCALES>([&](int turn, int line) {
        if constexpr (ACROSS_ROWS) {
            u32 stored = reader.stored(turn, stage, at, 0);
            ((u16*)scales.tall)[place_across(line)] = step_across(stored);
        } else if constexpr (FOLDS) {
            u32 four = reader.stored_four(turn, stage, at);
            u32 largest = max(max(four, four << 8), max(four << 16, four << 24)) >> 24;
            u32 shifts = largest * EACH_BYTE - four;
            float scale = Tall::decoded(largest);
            scales.shifts[place_of_tall(line)] = shifts;
            scales.tall[0][place_of_tall(line)] = scale;
            is_extreme |= scale > LARGEST_PLAIN_SCALE;
            u32 beyond = shifts | shifts + (127 - LARGEST_SHIFT) * EACH_BYTE;  // In the top bits.
            is_extreme |= (beyond & 128 * EACH_BYTE) != 0;
        } else {
            for (int span = 0; span < SPANS; span++) {
                u32 stored = reader.stored(turn, stage, at, span);
                float scale = Tall::decoded(stored);
                scales.tall[span][place_of_tall(line)] = X < 0 ? scale : float_of(stored);
                is_extreme |= fabsf(scale) > LARGEST_PLAIN_SCALE;
            }
        }
    });
    return is_extreme;
}

inline bool write_wide_scales(StageScales& scales, const WideReader& reader, int stage, int at) {
    bool is_extreme = false;
    each_place<WIDE_SCALES>([&](int turn, int place) {
        for (int span = 0; span < SPANS; span++) {
            float scale = Wide::decoded(reader.stored(turn, stage, at, span));
            scales.wide[span][place] = scale, is_extreme |= fabsf(scale) > LARGEST_PLAIN_SCALE;
        }
    });
    return is_extreme;
}

inline void help_fill(Shared& shared, const Arguments& arguments, const Work& work,
                      Turn<STAGES>& turn) {
    TallReader tall(arguments.tall(), work, work.tall);
    WideReader wide(arguments.wide(), work, work.wide);
    #pragma unroll 1
    for (int at = work.start / (BATCH * DEPTH) * (BATCH * DEPTH); at < work.end;) {
        tall.load_batch(at), wide.load_batch(at);
        #pragma unroll
        for (int i = 0; i < BATCH; i++, at += DEPTH) {
            if (at < work.first_stage() || at >= work.end) continue;
            Stage& stage = shared.stages[turn.place];
            StageScales& scales = shared.scales[turn.place];
            shared.emptied[turn.place].await(turn.parity ^ 1);
            if constexpr (!IS_TALL_MAPPED)
                copy_lines<TALL_ALIGNMENT>(stage.tall, arguments.tall(), work.tall, at);
            if constexpr (!IS_WIDE_MAPPED)
                copy_lines<WIDE_ALIGNMENT>(stage.wide, arguments.wide(), work.wide, at);
            bool is_extreme = write_tall_scales(scales, tall, i, at);
            is_extreme |= write_wide_scales(scales, wide, i, at);
            is_extreme = __any_sync(ALL_LANES, is_extreme);
            if (!IS_MAPPED) close_copies(), await_copies<0>(), publish_to_products();
            bool leads = is_elected();
            if (leads) scales.is_extreme[threadIdx.x / 32 % 4] = is_extreme;
            arrive_together(shared.filled[turn.place], leads);
            turn.advance();
        }
    }
}

inline void describe(Summary& summary, const Arguments& arguments, const Work& work,
                     const Tile& tile) {
    auto fill = [&](float* scales, auto factor, Lines lines) {
        return [=, &work](int, int place) {
            int matrix = ACROSS_ROWS ? work.matrix : 0, line = ACROSS_ROWS ? 0 : lines.at(place);
            scales[place] = work.end ? factor.line_scale(matrix, line) : 0;
        };
    };
    if (threadIdx.x == WORKERS) summary.work = work;
    if (TALL_WAITS) each_place<TALL>(fill(summary.tall_scales, arguments.tall(), work.tall));
    if (WIDE_WAITS) each_place<WIDE>(fill(summary.wide_scales, arguments.wide(), work.wide));
    each_place<(BIAS < 0 ? 0 : TURNED ? TALL : WIDE)>([&](int, int place) {
        const Product& product = arguments.product;
        i64 row = (TURNED ? work.tall : work.wide).at(place) - rows_above(product, tile);
        summary.biases[place] = tile.has_weights ? product.bias(tile.expert, row) : 0;
    });
}

// While an earlier kernel ends, the first scales can come as far as the L2 cache.
template <int COUNT, int HEIGHT, typename F>
inline void fetch_scales(const F& factor, const Work& work, Lines lines) {
    each_place<F::BLOCK_LENGTH && !ACROSS_ROWS ? COUNT : 0>([&](int, int place) {
        u64 index = factor.scale_at(factor.first_scale(lines.at(place * HEIGHT)), work.start);
        if (work.end) fetch_to_cache(factor.scales() + index * F::SCALE_SIZE);
    });
}

inline void help(Shared& shared, const Arguments& arguments) {
    Turn<STAGES> stage;
    Turn<2> turn;
    bool has_waited = OFFSETS >= 0;
    if (has_waited) await_earlier_kernel();
    each_work(arguments.product, [&](const Work& work, const Tile& tile) {
        if (!has_waited) {
            fetch_scales<TALL, 1>(arguments.tall(), work, work.tall);
            fetch_scales<WIDE / WIDE_HEIGHT, WIDE_HEIGHT>(arguments.wide(), work, work.wide);
            await_earlier_kernel(), has_waited = true;
        }
        shared.finished[turn.place].await(turn.parity ^ 1);
        describe(shared.summaries[turn.place], arguments, work, tile);
        arrive_together(shared.described[turn.place]);
        turn.advance();
        if constexpr (IS_HELPED) help_fill(shared, arguments, work, stage);
    });
    if (SPLIT > 1) return;
    shared.finished[turn.place].await(turn.parity ^ 1);
    if (threadIdx.x == WORKERS) shared.summaries[turn.place].work.end = -1;
    arrive_together(shared.described[turn.place]);
}
"""
