"""Choosing among each block's candidate scales."""

SEARCH = r"""
// Neighbours, then their sums, and so on, as in `cpu.reference.search`. It overwrites the terms.
inline float sum_in_pairs(float* terms, i64 count, i64 step = 1) {
    for (i64 distance = 1; distance < count; distance *= 2)
        for (i64 i = 0; i + distance < count; i += 2 * distance)
            terms[i * step] += terms[(i + distance) * step];
    return terms[0];
}

// The squared errors of every candidate for a piece's blocks, added up part by part.
struct Search {
    const Quantizing& plan;
    const Operands& operands;
    float *errors, *squares, *weights;

    Search(const Quantizing& plan, const Operands& operands, Arena& arena)
        : plan(plan),
          operands(operands),
          errors(arena.take<float>(plan.candidates * MOST_SPANS)),
          squares(arena.buffer<float>(plan.candidates ? plan.cut.height * plan.part : 0)),
          weights(arena.buffer<float>(operands.importance ? plan.part : 0)) {}

    // Dequantizing spreads a rotated value's error evenly over its run.
    void load_weights(Piece part) {
        for (i64 i = 0; i < part.width; i++)
            weights[i] = fabsf(scalar(operands.importance, plan.importance_dtype, part.column + i));
        i64 run = plan.layout.hadamard;
        for (i64 start = 0; run && start + run <= part.width; start += run) {
            float mean = sum_in_pairs(weights + start, run) / run;
            for (i64 i = 0; i < run; i++) weights[start + i] = mean;
        }
    }

    // It leaves each block's error at the place of each of its spans.
    APART void sum_squares(const Spans& spans, Piece part, i64 pitch) {
        for (i64 row = 0; row < part.height; row++) {
            float* own = squares + row * pitch;
            if (operands.importance) {
                SIMD for (i64 i = 0; i < part.width; i++) own[i] *= weights[i];
            }
            for (i64 i = part.width; i < pitch; i++) own[i] = 0;
        }
        i64 length = spans.length, across = pitch / length;
        for (; length % 2 == 0; length /= 2)
            halve(squares, spans.count * length, [](auto a, auto b) { return a + b; });
        for (i64 i = 0; length > 1 && i < spans.count; i++)
            squares[i] = sum_in_pairs(squares + i * length, length);
        if (!plan.is_square) return;
        for (i64 i = 0; i < across; i++) sum_in_pairs(squares + i, part.height, across);
        for (i64 i = across; i < spans.count; i++) squares[i] = squares[i - across];
    }

    void add(Spans& spans, const Tensor& tensor, Piece part, const float* values, i64 pitch,
             bool is_first) {
        if (operands.importance) load_weights(part);
        i64 count = spans.count;
        for (i64 number = 0; number < plan.candidates; number++) {
            for (i64 i = 0; i < count; i++) spans.choice[i] = number;
            plan.propose(spans, tensor);
            plan.square(spans, values, squares);
            sum_squares(spans, part, pitch);
            float* own = errors + number * MOST_SPANS;
            SIMD for (i64 i = 0; i < count; i++) own[i] = (is_first ? 0 : own[i]) + squares[i];
        }
    }

    // The first of the least wins.
    void settle(Spans& spans, const Tensor& tensor) {
        i64 count = spans.count;
        for (i64 i = 0; i < count; i++) spans.choice[i] = 0;
        for (i64 number = 1; number < plan.candidates; number++) {
            SIMD for (i64 i = 0; i < count; i++) {
                float error = errors[number * MOST_SPANS + i];
                spans.choice[i] = error < errors[i] ? number : spans.choice[i];
                errors[i] = min(error, errors[i]);
            }
        }
        plan.propose(spans, tensor);
    }
};
"""
