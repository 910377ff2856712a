"""A chunk's codes to the packed stream and back."""

PACKING = r"""
// A chunk's codes, one in each byte.
struct Codes {
    u32 fours[WIDTH / 4];
};

// A chunk's codes as they are stored: a little-endian stream of BITS each.
struct Packed {
    static constexpr int BYTES = WIDTH * BITS / 8, WORDS = (BYTES + 3) / 4;
    // Codes that do not fill whole words move in units of two bytes where those are aligned.
    static constexpr int UNIT = ALIGNED && BYTES % 2 == 0 ? 2 : 1;
    static constexpr u32 CODE = 0x00010001 * ((1 << BITS) - 1), TWO = (1 << 2 * BITS) - 1;
    u32 words[WORDS];

    static Packed of(const Codes& codes) {
        Packed packed = {};
        for (int i = 0; i < WIDTH / 4; i++) {
            u32 four = codes.fours[i], start = i * 4 * BITS;
            if (BITS == 4) {  // Bytes 0 and 2 take two codes each, which is quicker.
                u32& word = packed.words[i / 2];
                word = i % 2 ? __byte_perm(word, four + (four >> 4), 0x6420) : four + (four >> 4);
                continue;
            }
            if (BITS < 8) four = (four & CODE) | (four >> (8 - BITS) & CODE << BITS);
            if (BITS < 8) four = (four & TWO) | (four >> (16 - 2 * BITS) & ~TWO);
            packed.words[start / 32] |= four << start % 32;
            if (start % 32 + 4 * BITS > 32) packed.words[start / 32 + 1] = four >> -start % 32;
        }
        return packed;
    }

    Codes codes() const {
        Codes codes;
        for (int i = 0; i < WIDTH / 4; i++) {
            int start = i * 4 * BITS;
            u32 four = words[start / 32];
            if (BITS == 4) {
                four =
                    __byte_perm(four & 0x0F0F0F0F, four >> 4 & 0x0F0F0F0F, i % 2 ? 0x7362 : 0x5140);
            } else if (BITS < 8) {
                four = __funnelshift_r(four, words[(start + 4 * BITS - 1) / 32], start % 32);
                four = (four & TWO) | (four << (16 - 2 * BITS) & TWO << 16);
                four = (four & CODE) | (four << (8 - BITS) & CODE << 8);
            }
            codes.fours[i] = four;
        }
        return codes;
    }

    void read_unit(const u8* source, int byte) {
        u32 unit = UNIT == 2 ? *(const u16*)(source + byte) : source[byte];
        words[byte / 4] |= unit << byte % 4 * 8;
    }

    void write_unit(u8* target, int byte, u32 mask = ~0u) const {
        u32 unit = words[byte / 4] >> byte % 4 * 8 & mask;
        if (UNIT == 2) *(u16*)(target + byte) = unit;
        else target[byte] = unit;
    }

    // Narrow stores are slow. Where the codes of each eight lanes lie end to end, they pass through
    // shared memory, and BITS of those lanes store WIDTH bytes each. It says whether they could.
    bool store_by_eights(u8* target, bool is_whole) const {
        __shared__ uint4 memory[THREADS * BYTES / 16];
        int member = threadIdx.x % 8;
        u8* first = target - member * BYTES;
        bool follows = (u32)(u64)first == __shfl_sync(ALL_LANES, (u32)(u64)first, 0, 8);
        if (!__all_sync(ALL_LANES, is_whole && follows && (u64)first % WIDTH == 0)) return false;
        u8* own = (u8*)memory + threadIdx.x * BYTES;
        for (int byte = 0; byte < BYTES; byte += UNIT) write_unit(own, byte);
        __syncwarp();
        if (member < BITS) {
            u32 wide[WIDTH / 4];
            load_words<WIDTH / 4, true>(wide, own + member * (WIDTH - BYTES));
            store_words<WIDTH / 4, true>(first + member * WIDTH, wide);
        }
        __syncwarp();
        return true;
    }

    template <typename S> static u8* address(const Job& job, const Place& place) {
        const Extent& extent = S::extent(job);
        Unsigned row_bytes = ((Unsigned)extent.length * BITS + 7) / 8;
        Unsigned offset = place.row_number(extent) * row_bytes + (Unsigned)place.column / 8 * BITS;
        return job.operands.array<u8>(S::DATA) + offset;
    }

    template <typename S> static Packed load(const Job& job, const Place& place) {
        Packed packed = {};
        const u8* source = address<S>(job, place);
        if (BYTES % 4 == 0 && place.count == WIDTH) {
            load_words<WORDS>(packed.words, source);
        } else if ((!ALIGNED || BYTES % 4) && place.count) {
            #pragma unroll
            for (int byte = 0; byte < BYTES; byte += UNIT)
                if (8 * byte < place.count * BITS) packed.read_unit(source, byte);
        }
        return packed;
    }

    // Every lane of the warp must call it.
    template <typename S> void store(const Job& job, const Place& place) const {
        u8* target = address<S>(job, place);
        bool is_stored = place.count == WIDTH;
        if constexpr (BYTES % 4 == 0) store_in_step<WORDS>(target, words, is_stored);
        else is_stored = store_by_eights(target, is_stored);
        if ((!ALIGNED || BYTES % 4) && place.count && !is_stored) {
            #pragma unroll
            for (int byte = 0; byte < BYTES; byte += UNIT) {
                int real_bits = min(place.count * BITS - 8 * byte, 8 * UNIT);
                if (real_bits > 0) write_unit(target, byte, (1 << real_bits) - 1);
            }
        }
    }
};
"""
