"""Choosing among a block's candidate scales, with the arithmetic of `cpu.reference.search`."""

CANDIDATE = r"""
constexpr int CANDIDATE_COUNT = sizeof(CANDIDATES) / sizeof(Statistics);

// `core.search` says what the numbers mean.
inline Scale candidate(int number, const Statistics& statistics, const GlobalScale& global) {
    const float* numbers = CANDIDATES + number * Statistics::COUNT;
    Statistics changed = statistics;
    if constexpr (SCALE_DTYPE == BITS8) {
        int stored = scale_for(statistics, global).stored + (int)numbers[0];
        stored = min(max(stored, 0), SCALE_IS_E8M0 ? 0xFE : 0x7E);
        return checked(from_stored(stored, 0, global.step), statistics);
    } else if constexpr (HAS_OFFSET) {
        float half = statistics.top[0] * 0.5f + statistics.top[Statistics::COUNT - 1] * 0.5f;
        for (int i = 0; i < Statistics::COUNT; i++) changed.top[i] -= half * numbers[i];
        return scale_for(changed, global);
    } else {
        changed.top[0] *= fabsf(numbers[0]);
        Scale scale = scale_for(changed, global);
        if (KIND == INTEGER && numbers[0] < 0) {
            scale.multiplier = -scale.multiplier, scale.step = -scale.step;
            scale.stored ^= 1u << (8 * SCALE_BYTES - 1);
        }
        return scale;
    }
}
"""

SEARCH = r"""
// A chunk in the units of a search, and the weights of its errors.
struct Sample {
    float values[WIDTH], weights[WIDTH];
    int count;

    float error(const Scale& scale) const {
        float squares[WIDTH];
        #pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            float value = HAS_OFFSET ? values[i] - scale.center : values[i];
            float nearest = Element::nearest(value * scale.multiplier, scale.zero);
            float miss = nearest * scale.step - value;
            squares[i] = IMPORTANCE >= 0 ? miss * miss * weights[i] : miss * miss;
            if (!ALIGNED && i >= count) squares[i] = 0;
        }
        return count ? sum_in_pairs<WIDTH>(squares) : 0;
    }
};

// It works in units of a power of two near the amax, so that squares stay in range.
struct Search {
    Statistics statistics;
    GlobalScale global;
    float size, unit;

    Search(const Statistics& statistics, const GlobalScale& global)
        : statistics(statistics), global(global) {
        float reach = fmaxf(fabsf(statistics.top[0]), fabsf(statistics.top[Statistics::COUNT - 1]));
        size = fminf(fmaxf(clear_mantissa(reach), SMALLEST_NORMAL), 0x1p126f);
        unit = float_of((254 << 23) - bits_of(size));
    }

    // Every lane of the warp must call it.
    template <typename S>
    Sample sample(const Job& job, const Place& place, const Values& chunk) const {
        Sample sample;
        sample.count = place.count;
        #pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            sample.values[i] = (KIND == FLOAT ? fabsf(chunk[i]) : chunk[i]) * unit;
            sample.weights[i] =
                IMPORTANCE >= 0 && i < place.count
                    ? fabsf(job.operands.scalar(IMPORTANCE, IMPORTANCE_DTYPE, place.column + i))
                    : 0;
        }
        if constexpr (HADAMARD && IMPORTANCE >= 0) {  // An error is spread evenly over its run.
            float total[] = {sum_in_pairs<WIDTH>(sample.weights)};
            sum_over_team<RUN_LANES>(total);
            if (is_rotated<S>(job, place))
                for (float& weight : sample.weights) weight = total[0] / (RUN_LANES * WIDTH);
        }
        return sample;
    }

    // The number of the first candidate for which `error_of` is least. A candidate costs as much
    // as several values do, so SHARE neighbouring lanes with one block each work out their own.
    template <int SHARE, typename Error> int best(int member, Error error_of) const {
        int choice = 0;
        float least = 0;
        Scale own;
        #pragma unroll 1
        for (int number = 0, turn = 0; number < CANDIDATE_COUNT; number++) {
            if (turn == 0) {
                own = candidate(min(number + member, CANDIDATE_COUNT - 1), statistics, global);
                own.multiplier = saturate(own.multiplier * size, FLOAT32_MAX);
                own.step *= unit, own.center *= unit;
            }
            auto share = [&](float& field) {
                if (SHARE > 1) field = __shfl_sync(ALL_LANES, field, threadIdx.x - member + turn);
            };
            Scale scale = own;
            share(scale.multiplier), share(scale.step);
            if (HAS_OFFSET) share(HAS_ZERO_POINT ? scale.zero : scale.center);
            float error = error_of(scale);
            if (number == 0 || error < least) least = error, choice = number;
            turn = turn + 1 < SHARE ? turn + 1 : 0;
        }
        return choice;
    }
};
"""
