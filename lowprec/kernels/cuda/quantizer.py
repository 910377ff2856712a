"""Quantizing a chunk, whichever kernel found it and its block's statistics."""

QUANTIZER = r"""
constexpr bool FAKE = RESTORED >= 0, STORES_SCALES = !FAKE && !PER_TENSOR;
// A delayed cast records its amax in the history, or for a training layer in an output.
constexpr bool DELAYED = MULTIPLIER >= 0, OF_DELAYED_LAYER = DELAYED && HISTORY < 0;
constexpr int RECORD = OF_DELAYED_LAYER ? STATISTICS : HISTORY;
static_assert(!DELAYED || (PER_TENSOR && RECORD >= 0), "a delayed scale covers the tensor");
static_assert(HEADROOM_BITS < 0 || AMAX >= 0 || STATISTICS >= 0, "a first scale needs an amax");
static_assert(!(PER_TENSOR || HAS_GLOBAL_SCALE) || DELAYED || AMAX_BITS >= 0 || AMAX >= 0 ||
                  STATISTICS >= 0 || (PER_TENSOR && GIVEN_SCALE >= 0),
              "a tensor-wide scale needs an amax");
static_assert(!DELAYED || !STACKED, "a delayed scale is one number");
static_assert(!SEARCHES || !(PER_TENSOR || LONG_BLOCKS), "a search sees all of its block");
static_assert(!LONG_BLOCKS || STATISTICS >= 0, "long blocks need an earlier pass");

// These scales are never negative, so FP4's signs can be read from the input, two at a time.
constexpr bool SIGNS_IN_PAIRS = Values::PAIRED && Floats::IS_E2M1 && !STOCHASTIC && !HAS_FP4 &&
                                (SCALE_IS_E8M0 || HAS_GLOBAL_SCALE);
constexpr bool MAGNITUDES_IN_PAIRS = INPUT == BFLOAT16 && SCALE_IS_E8M0 && ARCH >= 80;

// What all chunks of a tensor share.
struct Quantizer {
    const Job& job;
    NoiseSource noise_source;
    Index first_amax;  // Where its measured amaxes start.
    GlobalScale global = {};
    Scale tensor_scale = {};

    // Every thread of the block must construct it.
    explicit Quantizer(const Job& job, Index first_amax = 0)
        : job(job), noise_source(NoiseSource::of(job.operands)), first_amax(first_amax) {
        if (KIND == TABLE) Levels::prepare();
        if (DELAYED) tensor_scale = delayed_scale();
        else if (!STACKED) take_amax_of(0);
    }

    Scale delayed_scale() const {
        if (HEADROOM_BITS < 0 || job.operands.has_delayed_scale())
            return from_multiplier(*job.operands.array<float>(MULTIPLIER));
        float amax = tensor_amax(0), headroom = float_of(job.operands.number(HEADROOM_BITS));
        return checked(from_multiplier(amax == 0 ? 1 : delayed_multiplier(amax, headroom)), {amax});
    }

    // The quantizer for a chunk. It differs from this one only where tensors are stacked.
    template <typename S> Quantizer at(const Place& place) const {
        Quantizer own = *this;
        if (STACKED && place.count) own.take_amax_of(tensor_of<S>(job, place));
        return own;
    }

    void take_amax_of(Index tensor) {
        if (PER_TENSOR) {
            // It is measured even if it is given, where no code could stand for a NaN.
            Statistics measured = {STATISTICS >= 0 ? measured_amax(tensor) : 0};
            Scale scale =
                GIVEN_SCALE >= 0 ? given_scale(tensor) : scale_for({tensor_amax(tensor)}, global);
            tensor_scale = checked(scale, measured);
        } else if (HAS_GLOBAL_SCALE) {
            global = global_scale_of(tensor_amax(tensor));
        }
    }

    float tensor_amax(Index tensor) const {
        if (AMAX_BITS >= 0) return float_of(job.operands.number(AMAX_BITS));
        if (AMAX >= 0) return fabsf(job.operands.scalar(AMAX, AMAX_DTYPE, tensor));
        return measured_amax(tensor);
    }

    float measured_amax(Index tensor) const {
        return job.operands.array<float>(STATISTICS)[first_amax + tensor];
    }

    Scale given_scale(Unsigned index) const {
        float offset = HAS_OFFSET ? job.operands.array<float>(GIVEN_OFFSET)[index] : 0;
        u32 stored = scale_bits(job.operands.array<u8>(GIVEN_SCALE), index);
        return from_stored(stored, offset, global.step);
    }

    template <typename S> Scale given_scale(const Place& place) const {
        constexpr int HEIGHT = SQUARE ? GROUP : 1;
        const Extent& extent = S::extent(job);
        if (place.row >= extent.rows || place.group() >= extent.groups) return {};
        Unsigned rows = ((Unsigned)extent.rows + HEIGHT - 1) / HEIGHT;
        Unsigned row = place.matrix * rows + (Unsigned)place.row / HEIGHT;
        return given_scale(row * extent.groups + place.group());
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

    // The scale of the block at `place`. `statistics` are ignored where the tensor has one scale or
    // an earlier pass measured them. `choice` is the candidate that any search found.
    template <typename S>
    Scale settle_scale(Statistics statistics, int choice, const Place& place) const {
        if (PER_TENSOR) return tensor_scale;
        if (LONG_BLOCKS && place.count) statistics = Statistics::read(block_keys<S>(job, place));
        if (GROUP == 0 && S::extent(job).length == 0) statistics = {};  // As if it held zeros.
        return GIVEN_SCALE >= 0 ? checked(given_scale<S>(place), statistics)
               : SEARCHES       ? candidate(choice, statistics, global)
                                : scale_for(statistics, global);
    }

    template <typename S>
    Codes encode(const Values& chunk, const Scale& scale, const Place& place) const {
        float values[WIDTH], noise[WIDTH];
        if (STOCHASTIC) noise_source.fill<S>(noise, job, place);
        for (int i = 0; i < WIDTH; i++) values[i] = (chunk[i] - scale.center) * scale.multiplier;
        if (OF_DELAYED_LAYER)  // Infinity becomes NaN, and nothing else changes.
            for (int i = 0; i < WIDTH; i++) values[i] = fmaf(chunk[i], 0, values[i]);
        Codes codes;
        #pragma unroll
        for (int i = 0; i < WIDTH; i += 4) {
            const u32* pairs = chunk.words + i / 2;
            u32 four;
            if constexpr (!SIGNS_IN_PAIRS)
                four = Element::encode<STOCHASTIC>(values + i, noise + i, scale.zero);
            else if constexpr (MAGNITUDES_IN_PAIRS)
                four = Floats::magnitudes_by_lines(pairs, scale.multiplier);
            else four = Floats::magnitudes_by_lines(values + i);
            if constexpr (SIGNS_IN_PAIRS) four |= Floats::signs_of(pairs);
            codes.fours[i / 4] = scale.is_broken ? 0 : four;
        }
        return codes;
    }
};

// Every lane of the warp must call it.
template <typename S>
inline Output restore(const Job& job, const Place& place, const Codes& codes, const Scale& scale) {
    return restore(codes, scale.step, scale.offset, is_rotated<S>(job, place));
}

// Blocks that are known before the chunk is seen need no statistics from it.
constexpr bool MEASURES_BLOCKS = !PER_TENSOR && !LONG_BLOCKS;
"""
