"""Quantizing a chunk, whichever kernel found it and its block's statistics."""

QUANTIZER = r"""
constexpr bool DELAYED = HISTORY >= 0, FAKE = RESTORED >= 0;
static_assert(!DELAYED || (PER_TENSOR && MULTIPLIER >= 0), "a delayed scale covers the tensor");
static_assert(!(PER_TENSOR || HAS_GLOBAL_SCALE) || DELAYED || AMAX_BITS >= 0 || AMAX >= 0 ||
                  STATISTICS >= 0,
              "a tensor-wide scale needs an amax");
static_assert(!DELAYED || !STACKED, "a delayed scale is one number");
static_assert(!LONG_BLOCKS || STATISTICS >= 0, "long blocks need an earlier pass");

inline Scale scale_for(const Statistics& statistics, const GlobalScale& global) {
    constexpr u32 NAN_SCALE = SCALE_IS_E8M0             ? 0xFF
                              : SCALE_DTYPE == BITS8    ? 0x7F
                              : SCALE_DTYPE == FLOAT16  ? 0x7E00
                              : SCALE_DTYPE == BFLOAT16 ? NAN_BITS >> 16
                                                        : NAN_BITS;
    Scale scale = apply_rule(statistics.top, global);
    scale.is_broken = HAS_GLOBAL_SCALE && !is_finite(global.step);
    for (float top : statistics.top) scale.is_broken |= !is_finite(top);
    if (scale.is_broken) scale.stored = NAN_SCALE, scale.step = scale.offset = float_of(NAN_BITS);
    return scale;
}

// What all chunks of a tensor share.
struct Quantizer {
    const Job& job;
    NoiseSource noise_source;
    GlobalScale global = {};
    Scale tensor_scale = {};

    explicit Quantizer(const Job& job) : job(job), noise_source(NoiseSource::of(job.operands)) {
        if (DELAYED) tensor_scale = from_multiplier(*job.operands.array<float>(MULTIPLIER));
        else if (!STACKED) take_amax_of(0);
    }

    // The quantizer for a chunk. It differs from this one only where tensors are stacked.
    template <typename S> Quantizer at(const Place& place) const {
        Quantizer own = *this;
        if (STACKED && place.count) own.take_amax_of(tensor_of<S>(job, place));
        return own;
    }

    void take_amax_of(Index tensor) {
        if (PER_TENSOR) {
            tensor_scale = scale_for({tensor_amax(tensor)}, global);
        } else if (HAS_GLOBAL_SCALE) {
            float amax = tensor_amax(tensor), multiplier = ratio(448 * LARGEST, amax);
            global = {multiplier, is_finite(amax) ? 1 / multiplier : float_of(NAN_BITS)};
        }
    }

    float tensor_amax(Index tensor) const {
        if (AMAX_BITS >= 0) return float_of(job.operands.number(AMAX_BITS));
        if (AMAX >= 0) return fabsf(job.operands.scalar(AMAX, AMAX_DTYPE, tensor));
        return job.operands.array<float>(STATISTICS)[tensor];
    }

    // Each of a job's first threads stores one tensor's scale, so that empty tensors get theirs.
    template <typename S> void store_tensor_wide(u32 block) const {
        u64 tensor = STACKED ? (u64)block * THREADS + threadIdx.x : 0;
        if (FAKE || !S::AXIS) return;
        if (STACKED ? tensor >= job.tensors() : block != 0 || threadIdx.x != 0) return;
        Quantizer own = *this;
        if (STACKED) own.take_amax_of(tensor);
        if (PER_TENSOR) job.operands.array<u32>(S::SCALE)[tensor] = own.tensor_scale.stored;
        if (HAS_GLOBAL_SCALE) job.operands.array<float>(S::GLOBAL_SCALE)[tensor] = own.global.step;
    }

    // The scale of the block at `place`, which is stored if that is the block's first chunk.
    // `statistics` are ignored where the tensor has one scale or an earlier pass measured them.
    template <typename S>
    Scale settle_scale(Statistics statistics, const Place& place, bool is_first) const {
        if (PER_TENSOR) return tensor_scale;
        if (LONG_BLOCKS && place.count) statistics = Statistics::read(block_keys<S>(job, place));
        if (GROUP == 0 && S::extent(job).length == 0) statistics = {};  // As if it held zeros.
        Scale scale = scale_for(statistics, global);
        if (!FAKE && is_first) store_scale<S>(job, place, scale);
        return scale;
    }

    template <typename S>
    Codes encode(const Input& chunk, const Scale& scale, const Place& place) const {
        float values[WIDTH], noise[WIDTH];
        if (STOCHASTIC) noise_source.fill<S>(noise, job, place);
        for (int i = 0; i < WIDTH; i++) values[i] = (chunk[i] - scale.center) * scale.multiplier;
        Codes codes;
        #pragma unroll
        for (int i = 0; i < WIDTH; i += 4) {
            u32 four = Element::encode<STOCHASTIC>(values + i, noise + i, scale.zero);
            codes.fours[i / 4] = scale.is_broken ? 0 : four;
        }
        return codes;
    }
};

// Blocks that are known before the chunk is seen need no statistics from it.
constexpr bool MEASURES_BLOCKS = !PER_TENSOR && !LONG_BLOCKS;
"""
