"""Block statistics, merged across a chunk, a team of threads, and the whole grid."""

STATISTICS = r"""
// {amax}, or {max, -min} where the format has an offset. Either way, merging takes maxima.
struct Statistics {
    static constexpr int COUNT = HAS_OFFSET ? 2 : 1;
    float top[COUNT];

    static Statistics of_nothing() {
        Statistics none;
        for (float& top : none.top) top = HAS_OFFSET ? -FLOAT32_MAX : 0;
        return none;
    }

    void merge(const Statistics& other) {
        for (int i = 0; i < COUNT; i++) top[i] = max_or_nan(top[i], other.top[i]);
    }

    void merge_lane(int lane) {
        for (float& mine : top) mine = max_or_nan(mine, __shfl_sync(ALL_LANES, mine, lane));
    }

    void merge_partner(int distance) {
        for (float& mine : top) mine = max_or_nan(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    }

    // In memory, each is a key that orders as an unsigned integer, with NaN highest and 0 as the
    // key of nothing. An amax is its own key.
    void publish(u32* keys) const {
        for (int i = 0; i < COUNT; i++) {
            u32 key = top[i] != top[i] ? NAN_BITS : bits_of(top[i]);
            atomicMax(keys + i, !HAS_OFFSET ? key : key >> 31 ? ~key : key | 0x80000000);
        }
    }

    static Statistics read(const u32* keys) {
        Statistics statistics;
        for (int i = 0; i < COUNT; i++) {
            u32 key = keys[i];
            statistics.top[i] = float_of(!HAS_OFFSET ? key : key >> 31 ? key & 0x7FFFFFFF : ~key);
        }
        return statistics;
    }
};

template <Dtype TYPE> inline Statistics measure(const Chunk<TYPE>& chunk, const Place& place) {
    Statistics statistics = Statistics::of_nothing();
    if (!HAS_OFFSET) {
        statistics.top[0] = extreme_of<LARGER_MAGNITUDE>(chunk);  // A missing chunk is zeros.
    } else if (place.count) {
        statistics.top[0] = extreme_of<LARGER>(chunk);
        statistics.top[Statistics::COUNT - 1] = extreme_of<SMALLER>(chunk);
    }
    return statistics;
}

// Give each of SIZE neighbouring threads the statistics of them all. Every thread of the block
// must call it, and each call in a kernel that spans warps needs its own `turn`.
template <int SIZE, int TURNS = 1> inline void merge_team(Statistics& statistics, int turn = 0) {
    for (int distance = 1; distance < SIZE && distance < 32; distance *= 2)
        statistics.merge_partner(distance);
    if constexpr (SIZE > 32) {
        __shared__ Statistics warps[TURNS][THREADS / 32];
        if (threadIdx.x % 32 == 0) warps[turn][threadIdx.x / 32] = statistics;
        __syncthreads();
        for (int i = 0; i < SIZE / 32; i++)
            statistics.merge(warps[turn][threadIdx.x / SIZE * (SIZE / 32) + i]);
    }
}

// Terms are added as neighbours, then pairs of those, and so on. So their sum is the same however
// a block is divided among threads.
template <int N> inline float sum_in_pairs(const float* terms) {
    constexpr int FIRST = N > 8 ? 8 : N > 4 ? 4 : N > 2 ? 2 : 1;
    static_assert(N <= 16, "the first part is the largest power of two below N");
    if constexpr (N == 1) return terms[0];
    else return sum_in_pairs<FIRST>(terms) + sum_in_pairs<N - FIRST>(terms + FIRST);
}

// Each of SIZE neighbouring threads gets the sums of them all. Every thread must call it.
template <int SIZE, int N> inline void sum_over_team(float (&sums)[N]) {
    for (int distance = 1; distance < SIZE && distance < 32; distance *= 2)
        for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if constexpr (SIZE > 32) {
        __shared__ float warps[N][THREADS / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0)
            for (int i = 0; i < N; i++) warps[i][threadIdx.x / 32] = sums[i];
        __syncthreads();
        for (int i = 0; i < N; i++)
            sums[i] = sum_in_pairs<SIZE / 32>(warps[i] + threadIdx.x / SIZE * (SIZE / 32));
    }
}

inline void publish_tensor_amax(Statistics statistics, u32* key) {
    merge_team<THREADS>(statistics);
    if (threadIdx.x == 0) statistics.publish(key);
}

// Where the statistics pass leaves a long block's keys. The turned side's follow the straight's.
template <typename S> inline u32* block_keys(const Job& job, const Place& place) {
    const Extent &extent = S::extent(job), &straight = Straight::extent(job);
    Index index = place.row_number(extent) * extent.groups + place.group();
    if (S::IS_TURNED && Straight::AXIS) index += job.batch[0] * straight.rows * straight.groups;
    return job.operands.array<u32>(STATISTICS) + index * Statistics::COUNT;
}
"""
