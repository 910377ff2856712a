"""A chunk is WIDTH neighbours in a row, held in one thread's registers."""

CHUNKS = r"""
// ALIGNED promises 16-byte alignment, unit steps and no partial chunk. Without it, each access
// is as wide as its address allows, and none touches a byte outside the range asked for.
template <int N, bool IS_ALIGNED = ALIGNED> inline void load_words(u32* words, const void* source) {
    u32 address = IS_ALIGNED ? 0 : (u64)source, skip = address % 4;
    if (N % 4 == 0 && address % 16 == 0) {
        for (int i = 0; i + 3 < N; i += 4) {
            uint4 four = ((const uint4*)source)[i / 4];
            words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
        }
    } else if (N % 2 == 0 && address % 8 == 0) {
        for (int i = 0; i + 1 < N; i += 2) {
            uint2 two = ((const uint2*)source)[i / 2];
            words[i] = two.x, words[i + 1] = two.y;
        }
    } else if (skip == 0) {
        for (int i = 0; i < N; i++) words[i] = ((const u32*)source)[i];
    } else {
        const u8 *head = (const u8*)source - skip, *tail = head + 4 * N;
        u32 whole[N + 1] = {};
        if (skip & 1) whole[0] = (u32)head[skip] << 8 * skip;
        if (skip < 3) whole[0] |= (u32)((const u16*)head)[1] << 16;
        for (int i = 1; i < N; i++) whole[i] = ((const u32*)head)[i];
        if (skip & 2) whole[N] = *(const u16*)tail;
        if (skip & 1) whole[N] |= (u32)tail[skip - 1] << 8 * (skip - 1);
        for (int i = 0; i < N; i++) words[i] = __funnelshift_r(whole[i], whole[i + 1], 8 * skip);
    }
}

template <int N, bool IS_ALIGNED = ALIGNED>
inline void store_words(void* target, const u32* words) {
    u32 address = IS_ALIGNED ? 0 : (u64)target, skip = address % 4;
    if (N % 4 == 0 && address % 16 == 0) {
        for (int i = 0; i + 3 < N; i += 4)
            ((uint4*)target)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    } else if (N % 2 == 0 && address % 8 == 0) {
        for (int i = 0; i + 1 < N; i += 2) ((uint2*)target)[i / 2] = {words[i], words[i + 1]};
    } else if (skip == 0) {
        for (int i = 0; i < N; i++) ((u32*)target)[i] = words[i];
    } else {
        u8 *head = (u8*)target - skip, *tail = head + 4 * N;
        u32 first = words[0] << 8 * skip, last = words[N - 1] >> 8 * (4 - skip);
        if (skip & 1) head[skip] = words[0];
        if (skip < 3) ((u16*)head)[1] = first >> 16;
        for (int i = 1; i < N; i++)
            ((u32*)head)[i] = __funnelshift_l(words[i - 1], words[i], 8 * skip);
        if (skip & 2) *(u16*)tail = last;
        if (skip & 1) tail[skip - 1] = words[N - 1] >> 24;
    }
}

// Narrow stores are slow. So lanes whose 16 bytes lie end to end, off their alignment, each take
// the end of their neighbour's and store from one boundary to the next. The first and last of such
// a run store their own bytes as well. Every lane of the warp must call it.
template <int N> inline void store_in_step(u8* target, const u32* words, bool is_wanted) {
    u64 address = is_wanted ? (u64)target : 0;
    if constexpr (!ALIGNED && N == 4) {
        if (__any_sync(ALL_LANES, address % 8)) {
            u32 both[8], skip = address % 16, start = 16 - skip;
            for (int i = 0; i < 4; i++)
                both[i] = __shfl_up_sync(ALL_LANES, words[i], 1), both[4 + i] = words[i];
            for (int i = 0; i < 6; i++) both[i] = start & 8 ? both[i + 2] : both[i];
            for (int i = 0; i < 5; i++) both[i] = start & 4 ? both[i + 1] : both[i];
            for (int i = 0; i < 4; i++) both[i] = __funnelshift_r(both[i], both[i + 1], 8 * start);
            bool follows = __shfl_up_sync(ALL_LANES, address, 1) + 16 == address && skip;
            bool leads = __shfl_down_sync(ALL_LANES, address, 1) == address + 16;
            if (follows) store_words<4, true>(target - skip, both);
            is_wanted &= !(follows && leads);
        }
    }
    if (is_wanted) store_words<N>(target, words);
}

// 16-bit values stay packed in pairs; float64 is held as float32.
template <Dtype TYPE> struct Chunk {
    static constexpr int SIZE = TYPE == FLOAT64 ? 8 : TYPE == FLOAT32 ? 4 : 2;
    static constexpr bool PAIRED = SIZE == 2;
    static constexpr int WORDS = PAIRED ? WIDTH / 2 : WIDTH;
    u32 words[WORDS];

    float operator[](int i) const {
        if constexpr (PAIRED) return widen<TYPE>(words[i / 2], i % 2);
        else return float_of(words[i]);
    }

    // Beyond TYPE's range a value becomes its largest, or else infinity.
    template <bool SATURATES> static Chunk of(const float (&values)[WIDTH]) {
        Chunk chunk;
        #pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const float* own = values + (PAIRED ? 2 * i : i);
            u32& word = chunk.words[i];
            if constexpr (!PAIRED) word = bits_of(SATURATES ? saturate(*own, FLOAT32_MAX) : *own);
            else word = round_pair<TYPE, SATURATES>(own[0], own[1]);
        }
        return chunk;
    }

    // A partial chunk repeats its last value, which changes no statistic.
    void load(const u8* source, i64 step, int count) {
        if (TYPE != FLOAT64 && (ALIGNED || (count == WIDTH && step == 1)))
            return load_words<WORDS>(words, source);
        #pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            if constexpr (TYPE == FLOAT64) words[i] = bits_of(*(const double*)source);
            else if constexpr (TYPE == FLOAT32) words[i] = *(const u32*)source;
            else if (i % 2 == 0) words[i / 2] = *(const u16*)source;
            else words[i / 2] |= (u32) * (const u16*)source << 16;
            if (i + 1 < count) source += step * SIZE;
        }
    }

    void store(u8* target, i64 step, int count) const {
        bool is_whole = TYPE != FLOAT64 && count == WIDTH && step == 1;
        store_in_step<WORDS>(target, words, is_whole);
        if (is_whole) return;
        #pragma unroll
        for (int i = 0; i < WIDTH; i++, target += step * SIZE) {
            if (i >= count) break;
            if constexpr (TYPE == FLOAT64) *(double*)target = float_of(words[i]);
            else if constexpr (TYPE == FLOAT32) *(u32*)target = words[i];
            else *(u16*)target = words[i / 2] >> 16 * (i % 2);
        }
    }
};
using Input = Chunk<INPUT>;
using Output = Chunk<OUTPUT>;
// What is quantized: the input, or its rotation, which float16 might not hold.
using Values = Chunk<HADAMARD && INPUT == FLOAT16 ? FLOAT32 : INPUT>;

template <Extreme WHICH, Dtype TYPE> inline float extreme_of(const Chunk<TYPE>& chunk) {
    auto ranked = [](float value) {
        return WHICH == LARGER ? value : WHICH == SMALLER ? -value : fabsf(value);
    };
    if constexpr (Chunk<TYPE>::PAIRED && ARCH >= 86) {
        u32 pair = chunk.words[0];
        for (int i = 1; i < Chunk<TYPE>::WORDS; i++)
            pair = extreme_of_pairs<TYPE, WHICH>(pair, chunk.words[i]);
        return max_or_nan(ranked(widen<TYPE>(pair, 0)), ranked(widen<TYPE>(pair, 1)));
    }
    float top = ranked(chunk[0]);
    for (int i = 1; i < WIDTH; i++) top = max_or_nan(top, ranked(chunk[i]));
    return top;
}

inline i64 step_of(const Number* strides) { return ALIGNED ? 1 : strides[0].value; }

inline i64 element_offset(const Job& job, const Number* strides, const Place& place, i64 step) {
    i64 offset = place.column * step + (i64)place.row * strides[1];
    Index matrix = place.matrix;
    #pragma unroll
    for (int dim = BATCH_DIMS; dim > 0; dim--) {
        offset += i64(dim > 1 ? matrix % job.batch[dim] : matrix) * strides[1 + dim];
        if (dim > 1) matrix /= job.batch[dim];
    }
    return offset;
}

template <Dtype TYPE = INPUT>
inline Chunk<TYPE> load_input(const Job& job, const Place& place, int slot = X, int view = 0) {
    Chunk<TYPE> chunk = {};
    const Number* strides = job.strides[view];
    const u8* source = job.operands.array<u8>(slot) +
                       element_offset(job, strides, place, step_of(strides)) * chunk.SIZE;
    if (place.count) chunk.load(source, step_of(strides), place.count);
    return chunk;
}

constexpr i64 NOWHERE = 1;  // No aligned chunk lies at an odd offset.

// Stores that each fill half of a 32-byte sector cost twice as much. So for chunks of 32 bytes or
// more, two lanes trade halves, and write the even lane's sector together and then the odd one's.
template <int N> inline void store_by_sectors(u8* array, i64 offset, const u32* words) {
    bool is_odd = threadIdx.x % 2;
    i64 partners = __shfl_xor_sync(ALL_LANES, offset, 1);
    i64 offsets[] = {is_odd ? partners : offset, is_odd ? offset : partners};
    #pragma unroll
    for (int start = 0; start + 7 < N; start += 8) {
        u32 halves[2][4];
        for (int i = 0; i < 4; i++) {
            u32 low = words[start + i], high = words[start + 4 + i];
            u32 traded = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
            halves[0][i] = is_odd ? traded : low, halves[1][i] = is_odd ? high : traded;
        }
        for (int lane = 0; lane < 2; lane++)
            if (offsets[lane] != NOWHERE)
                store_words<4>(array + offsets[lane] + 4 * start + 16 * is_odd, halves[lane]);
    }
}

// Every lane of the warp must call it.
template <Dtype TYPE>
inline void store_values(const Job& job, const Place& place, const Chunk<TYPE>& chunk,
                         int slot = RESTORED) {
    constexpr int WORDS = Chunk<TYPE>::WORDS;
    const Number* strides = job.strides[VIEWS - 1];
    u8* array = job.operands.array<u8>(slot);
    i64 offset = element_offset(job, strides, place, step_of(strides)) * chunk.SIZE;
    if (ALIGNED && WORDS >= 8 && TYPE != FLOAT64)
        store_by_sectors<WORDS>(array, place.count ? offset : NOWHERE, chunk.words);
    else chunk.store(array + offset, step_of(strides), place.count);
}
"""
