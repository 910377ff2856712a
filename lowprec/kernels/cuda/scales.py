"""Writing and reading scales in either layout."""

SCALES = r"""
static_assert(SCALE_BYTES == (SCALE_DTYPE == BITS8 ? 1 : SCALE_DTYPE == FLOAT32 ? 4 : 2),
              "a scale is one byte, a 16-bit float or a float32");
static_assert(!HAS_OFFSET || !PADDED, "offsets have no padded layout");

template <typename S> inline Unsigned scale_index(const Job& job, const Place& place) {
    const Extent& extent = S::extent(job);
    return scale_position(ORDER, extent.padded_rows, extent.padded_groups, place.matrix,
                          (Unsigned)place.row / SCALE_HEIGHT, place.group());
}

// In the compact layout a tile writes a few bytes of each row's scales, and later tiles fill the
// rest of their 32-byte sector. That is slow unless the sector is cached. It pays to fetch it
// first, except that an aligned tile with one direction is done before the fetch is.
constexpr bool SHARES_SECTORS = SIDES == 2 && !PADDED;
constexpr bool FETCHES_SCALES = SHARES_SECTORS && (!ALIGNED || (Straight::AXIS && Turned::AXIS));

template <typename T> inline void write_bits(const Job& job, int slot, Unsigned index, u32 bits) {
    T* target = job.operands.array<T>(slot) + index;
    if (SHARES_SECTORS && !FETCHES_SCALES) store_and_hold(target, bits);
    else *target = bits;
}

inline void write_scale_bits(const Job& job, int slot, Unsigned index, u32 stored) {
    if (SCALE_DTYPE == BITS8) write_bits<u8>(job, slot, index, stored);
    else if (SCALE_DTYPE == FLOAT32) write_bits<u32>(job, slot, index, stored);
    else write_bits<u16>(job, slot, index, stored);
}

// Called for one chunk of a block in each row. Walks cover padding rows too, and a row's
// last block writes the padding after it, so the GEMM layout needs no pass of its own.
template <typename S>
inline void store_scale(const Job& job, const Place& place, const Scale& scale) {
    const Extent& extent = S::extent(job);
    Index group = place.group();
    Unsigned row = place.row;
    if (row % SCALE_HEIGHT || row / SCALE_HEIGHT >= extent.padded_rows || group >= extent.groups)
        return;
    Unsigned index = scale_index<S>(job, place);
    write_scale_bits(job, S::SCALE, index, !PADDED || row < extent.rows ? scale.stored : 0);
    if (HAS_OFFSET) write_bits<u32>(job, S::OFFSET, index, bits_of(scale.offset));
    if (PADDED && ORDER != COLUMN_MAJOR && group == extent.groups - 1) {
        // Padding ends at the next multiple of 4, and such entries are neighbours in both orders.
        for (int spare = 1; spare < 4; spare++)
            if (group + spare < extent.padded_groups)
                write_scale_bits(job, S::SCALE, index + spare, 0);
    }
}

// What is stored for a chunk. Loading is apart from decoding so that loads can be in flight
// together.
struct StoredChunk {
    Packed packed;
    u32 scale;
    float offset, global_step;

    template <typename S> static StoredChunk load(const Job& job, const Place& place) {
        StoredChunk stored = {Packed::load<S>(job, place)};
        if (!place.count) return stored;
        Index tensor = tensor_of<S>(job, place);
        Unsigned index = PER_TENSOR ? tensor : scale_index<S>(job, place);
        stored.scale = scale_bits(job.operands.array<u8>(S::SCALE), index);
        if (HAS_OFFSET) stored.offset = job.operands.array<float>(S::OFFSET)[index];
        if (HAS_GLOBAL_SCALE)
            stored.global_step = job.operands.array<float>(S::GLOBAL_SCALE)[tensor];
        return stored;
    }

    float step() const {
        return HAS_GLOBAL_SCALE ? decode_scale(scale) * global_step : decode_scale(scale);
    }
};

// Every lane of the warp must call these.
inline Output restore(const Codes& codes, float step, float offset, bool is_rotated) {
    float values[WIDTH];
    #pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        float scaled = Element::decode(codes.fours[i / 4], i % 4) * step;
        values[i] = HAS_OFFSET ? scaled + offset : scaled;
    }
    return rotated<OUTPUT, true, true>(values, is_rotated);
}

inline Output restore(const Job& job, const Place& place, const StoredChunk& stored) {
    bool rotates = is_rotated<Straight>(job, place);
    return restore(stored.packed.codes(), stored.step(), stored.offset, rotates);
}
"""
