"""GPTQ's inner loop. A thread takes one row of the weight through the listed columns."""

ROUND = r"""
struct Rounding {
    Operands operands;
    u64 rows, groups, count;
};
static_assert(sizeof(Rounding) == ARGUMENT_BYTES, "Python packs another Rounding");

extern "C" __global__ void __launch_bounds__(THREADS)
    round_with_feedback(const __grid_constant__ Rounding job) {
    __shared__ float errors[MOST_COLUMNS][THREADS];
    const Operands& operands = job.operands;
    u64 row = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (KIND == TABLE) Levels::prepare();
    if (row >= job.rows) return;
    float global_step = HAS_GLOBAL_SCALE ? *operands.array<float>(STRAIGHT_GLOBAL_SCALE) : 1;
    int count = job.count;
    for (int k = count - 1; k >= 0; k--) {
        u64 column = operands.array<int>(COLUMNS)[k], place = k * job.rows + row;
        u64 group = GROUP ? column / (GROUP ? GROUP : 1) : 0;
        u64 index = PER_TENSOR ? 0 : row / SCALE_HEIGHT * job.groups + group;
        u32 stored = scale_bits(operands.array<u8>(STRAIGHT_SCALE), index);
        float offset = HAS_OFFSET ? operands.array<float>(STRAIGHT_OFFSET)[index] : 0;
        float wanted = operands.array<float>(SOURCE)[place], pushed = 0;
        float original = operands.array<float>(ORIGINALS)[place];
        const float* feedback = operands.array<float>(FEEDBACK) + k;
        #pragma unroll 8
        for (int j = k + 1; j < count; j++)
            pushed = fmaf(feedback[j * count], errors[j][threadIdx.x], pushed);

        Scale scale = from_stored(stored, offset, global_step);
        float values[4] = {(wanted + pushed - scale.center) * scale.multiplier};
        u32 code = Element::encode<false>(values, nullptr, scale.zero);
        float value = saturate(Element::decode(code, 0) * scale.step + scale.offset, FLOAT32_MAX);
        float error = is_finite(original - value) ? original - value : 0;
        operands.array<float>(TARGET)[place] = value;
        operands.array<float>(ERRORS)[place] = errors[k][threadIdx.x] = error;
    }
}
"""
