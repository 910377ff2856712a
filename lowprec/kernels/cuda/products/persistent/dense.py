"""The sums of a 16-bit x, which is wide, by weights that are decoded and scaled in registers."""

MULTIPLY = r"""
static_assert(TURNED && IS_MAPPED && PART == WIDE, "the totals are the only sums");
static_assert(X_DIGITS == 1 && WEIGHT_DIGITS == 1 && !HAS_OFFSET && (SCALES_WEIGHTS || !GROUP),
              "a pair of weights is its codes times a step");

u16 step_across(u32 stored) { return PairScale<STAYS_LOW>({stored}, {stored}).step; }

struct DenseSums : Sums {
    static constexpr int STEPS = DEPTH / STEP;
    using PairCodes = Either<BITS == 4, u8, u16>::Type;

    // x keeps its order, so each pair is two neighbours, however its element would like them.
    static u32 pair(const u32 (&codes)[4], int i) {
        bool are_four = BITS == 4 && PAIRS_IN_TURN;
        u32 two = BITS == 4 ? codes[i] * 0x1001 : codes[i];
        u32 words[] = {are_four ? codes[i & 2] + (codes[i | 1] << 8) : two};
        return pair_of_codes<STAYS_LOW>({words}, are_four * (i % 2));
    }

    void decode_along(u32 (&pairs)[STEPS][4]) const {
        PairScale<STAYS_LOW> scales[2];
        const StageScales& staged = shared.scales[turn.place];
        #pragma unroll
        for (int step = 0; step < STEPS; step++) {
            if (SCALES_WEIGHTS && step * STEP % SPAN == 0) {
                Words<2> stored = of_tall_lines(staged.tall[step * STEP / SPAN]);
                for (int lower = 0; lower < 2; lower++)
                    scales[lower] = {{stored.words[lower]}, {stored.words[lower]}};
            }
            u32 codes[4];
            for (int i = 0; i < 4; i++) codes[i] = tall_codes<PairCodes>(turn.place, step, i);
            for (int i = 0; i < 4; i++) {
                u32 levels = pair(codes, i);
                pairs[step][i] = SCALES_WEIGHTS ? scales[i % 2].apply(levels) : levels;
            }
        }
    }

    // A transposed matrix gives a lane two bytes of each of two lines, and one of each is its own.
    void decode_across(u32 (&pairs)[STEPS][4]) const {
        const Words<STEPS * 2>* staged = (const Words<STEPS * 2>*)shared.scales[turn.place].tall;
        Words<STEPS * 2> steps;
        if (SCALES_WEIGHTS) steps = staged[line / TALL_HEIGHT * 4 + lane % 4];
        u32 turned[4];
        #pragma unroll
        for (int step = 0; step < STEPS; step++) {
            u8* own = shared.stages[turn.place].tall.piece(STEP * step + lane, warp / 2);
            if (step % 2 == 0) load_matrices<true>(turned, own);
            const u32* two = turned + step % 2 * 2;
            u32 fours = __byte_perm(two[0], two[1], warp % 2 ? 0x7351 : 0x6240);
            Words<2> codes = merged_fours(fours, fours >> 16);
            for (int i = 0; i < 4; i++) {
                u32 levels = pair_of_codes<STAYS_LOW>({codes.words}, i);
                u32 scale = steps.words[2 * step + i / 2];
                pairs[step][i] = SCALES_WEIGHTS ? fma_pairs<OPERAND>(levels, scale) : levels;
            }
        }
    }

    // One warpgroup decodes a stage while the other has the tensor cores.
    void add_stage() {
        u32 pairs[STEPS][4];
        if constexpr (ACROSS_ROWS) decode_across(pairs);
        else decode_along(pairs);
        pin_all<u32>(pairs);
        open_products();
        #pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint4 tall = {pairs[step][0], pairs[step][1], pairs[step][2], pairs[step][3]};
            queue_product(totals, tall, wide_name(turn.place, 0, step), true);
        }
        close_products();
    }

    void add_all(int start, int end) {
        if (start < end) await_stage();
        pin_all<float>(totals);
        #pragma unroll 1
        for (int at = start; at < end; at += DEPTH) {
            int place = turn.place;
            add_stage();
            turn.advance();
            if (at + DEPTH < end) await_stage();
            await_products<0>();
            pin_all<float>(totals);
            release(place);
        }
        each_total([&](float& total, Spot spot) {
            total *= two_to(-WEIGHT_POWER);
            if (TALL_WAITS) total *= summary.tall_scales[line + spot.tall()];
        });
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    multiply_many_tokens(const __grid_constant__ Arguments arguments) {
    take_role<DenseSums>(arguments);
}
"""
