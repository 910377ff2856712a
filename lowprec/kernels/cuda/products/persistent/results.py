"""The sums of two quantized operands.

The tensor cores keep only about 14 bits of a sum of FP8 products. So the sum of each span starts
afresh, and is scaled and added to a float32 total. While one warpgroup does that, the other has
the tensor cores.
"""

MULTIPLY = r"""
using Partial = Either<IS_INTEGER, int, float>::Type;
// There are registers for the partial sums of one part, which is so many wide lines.
constexpr int STEPS = SPAN / STEP, PARTS = WIDE / PART;
static_assert(WIDE % PART == 0 && PART % 16 == 0, "parts are whole pairs of 8 x 8 matrices");
static_assert(!CHAINS || (IS_INTEGER && !HAS_BLOCKS && !DECODES && PARTS == 1),
              "only integers under one scale can be left in the tensor cores to the end");
// Whether each wide line has its own scales. There are no registers to read those ahead into.
constexpr bool READS_LATE = IS_WIDE_BLOCKED && WIDE_HEIGHT == 1;
// Large tiles gain 2% by it. Longer stages than theirs would only take longer to compile.
constexpr int UNROLL = TALL * WIDE >= 128 * 128 && SPANS == 1 && !FOLDS && !DIVIDES_LENGTH ? 4 : 1;
constexpr bool READS_AHEAD = UNROLL > 1 && WIDE_HEIGHT > 1;  // The next stage's scales.

// value * a * b. With the smaller first, it overflows only if the result does.
inline float scaled_with_care(float value, float a, float b) {
    bool is_a_smaller = fabsf(a) < fabsf(b);
    return value * (is_a_smaller ? a : b) * (is_a_smaller ? b : a);
}

// Four 4-bit codes as bytes. The first two words of the table have the bytes of codes below 8.
// Those are positive, so the other codes choose a zero from them. The last two have the others'
// bytes halved, which makes them positive as well. `zero` keeps the table in registers.
inline u32 decode_four(u32 four, u32 zero) {
    u32 halved = choose_bytes(TABLE_2 + zero, TABLE_3, four ^ 0x8888);
    return 2 * halved + choose_bytes(TABLE_0 + zero, TABLE_1, four);
}

// The same for e2m1, lowered by `shift` binades. Codes are taken as negative, and then positive
// ones lose their sign.
inline u32 fold_four(u32 four, u32 shift, u32 zero) {
    constexpr u32 BYTE_SIGNS = 0x80808080;
    u32 larger = (TABLE_1 | BYTE_SIGNS) + zero - shift * 0x04040404;
    u32 smaller = (TABLE_0 | BYTE_SIGNS) + zero - shift * 0x04040400;
    u32 half_signs = choose_bytes(BYTE_SIGNS / 2 + zero, BYTE_SIGNS / 2, four);
    return choose_bytes(smaller, larger, four & 0x7777) - 2 * half_signs;
}

struct ResultSums : Sums {
    using PartSums = Partial[PART / 8][4];

    // What a span's scales are for a lane, apart from those that differ for every wide line.
    static constexpr int SAME = WIDE_HEIGHT > 1 ? WIDE_HEIGHT : WIDE;
    struct SpanScales {
        Words<2> tall;
        float wide[WIDE / SAME];

        float factor(Spot spot) const {
            float own = IS_TALL_BLOCKED ? float_of(tall.words[spot.lower]) : 1;
            return own * two_to(-LEVEL_POWER) * (WIDE_HEIGHT > 1 ? wide[spot.wide() / SAME] : 1);
        }
    };

    SpanScales read_scales(int place, int span) const {
        const StageScales& scales = shared.scales[place];
        SpanScales own;
        if (IS_TALL_BLOCKED) own.tall = of_tall_lines(scales.tall[span]);
        for (int i = 0; i < WIDE / SAME * (WIDE_HEIGHT > 1); i++)
            own.wide[i] = ((const volatile float*)scales.wide[span])[i];
        return own;
    }

    // Nonzero if any of the three helpers saw an extreme scale in the stage whose turn it is.
    u32 extremes() const {
        return HAS_BLOCKS ? *(volatile u32*)shared.scales[turn.place].is_extreme & 0xFFFFFF : 0;
    }

    // A group along the length may start or end within a stage. Other groups' codes become zeros.
    void clear_others(Stage& stage, int at, int start, int end) const {
        if (!DIVIDES_LENGTH || (at >= start && at + DEPTH <= end)) return;
        Words<4> kept = {};
        #pragma unroll
        for (int byte = 0; byte < 16; byte++) {
            int position = at + threadIdx.x % 8 * 16 + byte;
            if (position >= start && position < end) kept.words[byte / 4] |= 255 << byte % 4 * 8;
        }
        auto clear = [&](auto& box, int lines) {
            #pragma unroll 4
            for (int own = threadIdx.x / 8; own < lines; own += WORKERS / 8) {
                Words<4>& piece = *(Words<4>*)box.piece(own, threadIdx.x % 8);
                Words<4> codes = piece;
                for (int i = 0; i < 4; i++) codes.words[i] &= kept.words[i];
                piece = codes;
            }
        };
        if (!DECODES) clear(stage.tall, TALL);  // No 4-bit code is a NaN, so zeros cancel those.
        clear(stage.wide, WIDE);
        publish_to_products();
        sync_threads<WORKERS>();
    }

    // A warp's tall operand for some steps, if it must be decoded.
    template <int COUNT> using TallSteps = u32[COUNT][4];

    template <int COUNT>
    void decode(TallSteps<COUNT>& tall, int place, int first_step, bool folds) const {
        Words<2> shifts = folds ? of_tall_lines(shared.scales[place].shifts) : Words<2>{};
        // The assembler would put off each plain load until it must wait for it.
        #pragma unroll
        for (int i = 0; i < 4 * COUNT * DECODES; i++)
            tall[i / 4][i % 4] = tall_codes<volatile u16>(place, first_step + i / 4, i % 4);
        #pragma unroll
        for (int i = 0; i < 4 * COUNT * DECODES; i++) {
            u32 shift = __byte_perm(shifts.words[i % 2], 0, 0x4440 + first_step + i / 4);
            u32 &four = tall[i / 4][i % 4], zero = lane / 32;
            four = FOLDS ? fold_four(four, shift, zero) : decode_four(four, zero);
        }
    }

    template <int COUNT> void queue(PartSums& sums, TallSteps<COUNT>& tall, int place, int part,
                                    int first_step, bool adds) const {
        if (DECODES) pin_all<u32>(tall);
        open_products();
        #pragma unroll
        for (int i = 0; i < COUNT; i++) {
            u32 step = first_step + i, bytes = warp / 4 * 64 * LINE_BYTES;
            queue_product(sums, tall_operand(tall[i], name_in(place, bytes + step * STEP_BYTES)),
                          wide_name(place, part * PART, step), adds || i);
        }
        close_products();
    }

    static auto tall_operand(const u32 (&words)[4], u64 name) {
        if constexpr (DECODES) return uint4{words[0], words[1], words[2], words[3]};
        else return name;
    }

    // Adds the stage whose turn it is. While the tensor cores work, it waits for any next stage.
    // Returns that one's `extremes`, and decodes its first span amid the last sums of this one.
    u32 add_stage(bool is_last, SpanScales& own, TallSteps<STEPS>& tall) {
        int place = turn.place;
        const StageScales& scales = shared.scales[place];
        u32 next_extremes = 0;
        #pragma unroll
        for (int i = 0; i < SPANS * PARTS; i++) {
            int span = i / PARTS, part = i % PARTS;
            bool ends_stage = i == SPANS * PARTS - 1;
            if (span && !part) decode(tall, place, span * STEPS, FOLDS);
            PartSums sums;
            await_turn(warp);
            queue(sums, tall, place, part, span * STEPS, false);
            pass_turn(warp);
            if (!part && !READS_AHEAD) own = read_scales(place, span);
            float factors[WIDE / SAME][2];
            each_total<PART>(part * PART, [&](float&, Spot spot) {
                factors[spot.wide() / SAME][spot.lower] = own.factor(spot);
            });
            if (ends_stage) turn.advance();
            if (ends_stage && !is_last) {
                await_stage();
                next_extremes = extremes();
                if (READS_AHEAD) own = read_scales(turn.place, 0);
            }
            await_products<0>();
            pin_all<Partial>(sums);
            if (ends_stage) decode(tall, is_last ? place : turn.place, 0, FOLDS);
            if (ends_stage && !READS_LATE) release(place);
            each_total<PART>(part * PART, [&](float& total, Spot spot) {
                float factor = factors[spot.wide() / SAME][spot.lower];
                if (READS_LATE) factor *= of_wide_line(scales.wide[span], spot);
                total = fmaf(sums[spot.in_part()][spot.corner()], factor, total);
                pin(total);  // Or it might be put off, and the sums copied.
            });
            if (ends_stage && READS_LATE) release(place);
        }
        return next_extremes;
    }

    float tall_scale_with_care(const StageScales& scales, int step, Spot spot) const {
        if (!IS_TALL_BLOCKED) return summary.tall_scales[line + spot.tall()];
        u32 own = place_of_tall(line) + spot.lower;
        float scale = scales.tall[step / STEPS][own];
        if (!FOLDS) return scale;
        return Tall::decoded((bits_of(scale) >> 23 & 255) - (scales.shifts[own] >> 8 * step & 255));
    }

    // The same for scales of any size, a step at a time, on totals that have been settled.
    void add_stage_with_care() {
        const StageScales& scales = shared.scales[turn.place];
        #pragma unroll 1
        for (int step = 0; step < DEPTH / STEP; step++) {
            TallSteps<1> tall;
            #pragma unroll
            for (int part = 0; part < PARTS; part++) {
                if (!part) decode(tall, turn.place, step, false);
                PartSums sums;
                queue(sums, tall, turn.place, part, step, false);
                await_products<0>();
                pin_all<Partial>(sums);
                each_total<PART>(part * PART, [&](float& total, Spot spot) {
                    auto* own = IS_WIDE_BLOCKED ? scales.wide[step / STEPS] : summary.wide_scales;
                    float wide =
                        WIDE_HEIGHT > 1 ? own[spot.wide() / SAME] : of_wide_line(own, spot);
                    float sum = sums[spot.in_part()][spot.corner()] * two_to(-LEVEL_POWER);
                    total += scaled_with_care(sum, tall_scale_with_care(scales, step, spot), wide);
                });
            }
        }
        release(turn.place);
        turn.advance();
    }

    // Integers add exactly, so all stages are queued onto one set of sums.
    void add_chain(int at, int start, int end) {
        PartSums sums = {};
        TallSteps<STEPS> tall;
        int before = -1;
        pin_all<Partial>(sums);
        #pragma unroll 1
        for (; at < end; at += DEPTH, before = turn.place, turn.advance()) {
            await_stage();
            clear_others(shared.stages[turn.place], at, start, end);
            queue(sums, tall, turn.place, 0, 0, true);
            await_products<1>();
            if (before >= 0) release(before);
        }
        await_products<0>();
        pin_all<Partial>(sums);
        if (before >= 0) release(before);
        each_total([&](float& total, Spot spot) { total = sums[spot.in_part()][spot.corner()]; });
    }

    // Applies the scales that have waited. Part of a huge tall one waits for the wide one.
    void settle() {
        auto is_huge = [](float scale) { return !HAS_BLOCKS && fabsf(scale) > 0x1p64f; };
        bool has_huge = false;
        each_total([&](float& total, Spot spot) {
            float tall = IS_TALL_BLOCKED ? 1 : summary.tall_scales[line + spot.tall()];
            total *= is_huge(tall) ? tall * 0x1p-64f : tall, has_huge |= is_huge(tall);
            if (!IS_WIDE_BLOCKED) total *= of_wide_line(summary.wide_scales, spot);
        });
        if (!HAS_BLOCKS && __any_sync(ALL_LANES, has_huge))
            each_total([&](float& total, Spot spot) {
                total *= is_huge(summary.tall_scales[line + spot.tall()]) ? 0x1p64f : 1;
            });
    }

    void add_all(int start, int end) {
        int at = start / DEPTH * DEPTH;
        if constexpr (CHAINS) {
            add_chain(at, start, end);
        } else if (at < end) {
            await_stage();
            SpanScales own = read_scales(turn.place, 0);
            TallSteps<STEPS> tall;
            decode(tall, turn.place, 0, FOLDS);
            #pragma unroll UNROLL
            for (u32 seen = extremes(); at < end && !(HAS_BLOCKS && __any_sync(ALL_LANES, seen));
                 at += DEPTH) {
                clear_others(shared.stages[turn.place], at, start, end);
                seen = add_stage(at + DEPTH >= end, own, tall);
            }
        }
        settle();
        #pragma unroll 1
        for (; HAS_BLOCKS && at < end; at += DEPTH) {
            await_stage();
            clear_others(shared.stages[turn.place], at, start, end);
            add_stage_with_care();
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    multiply_results(const __grid_constant__ Arguments arguments) {
    take_role<ResultSums>(arguments);
}
"""
