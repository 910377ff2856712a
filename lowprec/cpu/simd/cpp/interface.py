"""What the libraries hand each other. The structs that Python fills follow it, from `structs`."""

INTERFACE = r"""
// Some rows and columns. A row's number counts through all the dimensions in front of the last.
struct Piece {
    i64 row, height, column, width;
};

// The offset of each index of some dimensions, the last of which comes first here.
struct Dims {
    i64 count;
    struct {
        i64 size, step;
    } each[MOST_DIMS];

    i64 offset_of(i64 index) const {
        i64 offset = 0;
        for (i64 i = 0; i < count - 1; index /= each[i++].size)
            offset += index % each[i].size * each[i].step;
        return offset + index * each[count - 1].step;
    }
};

// A span is as much of a block as lies in one row of a piece. These are the scales of all of them,
// with the members of a Scale apart so that loops over spans vectorize.
struct Spans {
    static constexpr int ROOM = MOST_SPANS + 16;  // Or all members would share a set of the cache.
    i64 count, length;
    float top[2][ROOM], multiplier[ROOM], step[ROOM], offset[ROOM], center[ROOM], zero[ROOM];
    u32 stored[ROOM], is_broken[ROOM], choice[ROOM];
};

// What holds for a whole tensor.
struct Tensor {
    enum { BY_RULE, GIVEN, DELAYED, FIRST_DELAYED } source;
    float amax, measured, multiplier, headroom;
};

// Brings memory into the cache at the pace of other work, so that neither waits for the other.
struct Fetcher {
    // Zen 3 reads two streams faster than one: the halves of the next block, side by side.
    static constexpr int MOST_STREAMS = LANES == 8 ? 2 : 1;
    static constexpr u64 BLOCK = 65536, AHEAD = 8192;  // Bytes. The second is for one stream.
    u64 start, bits_each;

    // A cache line must hold the bits of EVERY values.
    template <int VALUES, int EVERY = 32, int STREAMS = MOST_STREAMS> void fetch(u64 first) const {
        auto line = [](u64 address) { __builtin_prefetch((void*)address, 0, 2); };
        if constexpr (STREAMS == 1) {
            for (int i = 0; i < VALUES; i += EVERY)
                line(start + AHEAD + (first + i) * (bits_each / 8));
        } else if (VALUES >= 2 * EVERY || first % (2 * EVERY) == 0) {
            for (int i = 0; i < VALUES; i += 2 * EVERY) {
                u64 at = start + (first + i) * bits_each / 8;
                at = at / BLOCK * BLOCK + at % BLOCK / 2 + BLOCK;
                line(at), line(at + BLOCK / 2);
            }
        }
    }

    // So many eighths of what `count` values would fetch, for one of several loops over them.
    Fetcher take(u64 eighths, u64 count) {
        Fetcher share = {start, bits_each / 8 * eighths};
        start += count * share.bits_each / 8;
        return share;
    }
};

// Rows that are one run of memory.
struct Lines {
    u64 start, row_bytes;

    void fetch(u64 row, u64 rows) const {
        for (u64 byte = row * row_bytes; byte < (row + rows) * row_bytes; byte += 64)
            __builtin_prefetch((void*)(start + byte), 0, 2);
    }
};

// Some rows of weights, `length` values of each, and the arranged tokens that multiply them.
struct Band {
    const u8* codes;
    i64 row_bytes, rows, length;
    i64 ahead;  // From some codes to those that are worth fetching as they are read.
    const float *steps, *offsets;  // For each span of each row.
    Lines later_scales;            // Those of the next band.
    u8* tokens;
    i64 token_bytes, token_count;
    float* sums;
    i64 sums_pitch;
    float* panel;  // Room for decoded weights.
};

// A loop over values may run on to a multiple of SLACK, so buffers have that much to spare.
constexpr i64 SLACK = 128;

// The functions of a format. Codes are one in each byte, in rows `pitch` apart.
using Choose = float (*)(Spans&, const Tensor&);  // It returns any global scale.
// Given `data`, it may pack them there instead, and returns whether it did.
using Encode = bool (*)(const Spans&, const float* values, const float* noise, u8* codes, u8* data,
                        const Fetcher&);
using Decode = void (*)(const u8*, i64 spans, i64 length, const float* steps, const float* offsets,
                        float* values, Fetcher);
using Pack = void (*)(u8* codes, i64 pitch, u8* data, i64 row_bytes, i64 height, i64 width);
using Unpack = void (*)(u8* codes, i64 pitch, const u8* data, i64 row_bytes, i64 height, i64 width);
using DecodeScales = void (*)(const u32* stored, float global_scale, float* steps, i64 count);
using Propose = void (*)(Spans&, const Tensor&);
using Square = void (*)(const Spans&, const float* values, float* squared_errors);
using Arrange = void (*)(const void* values, const float* steps, const Band&, i64 token);
using Dot = void (*)(const Band&);

// One of a step's items, in `memory` of its own. With no memory, it returns how much that takes.
struct Operands;
using Work = i64 (*)(const void* plan, const Operands&, i64 item, u8* memory);
// GOMP_parallel.
using OpenMP = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
"""

KERNEL = r"""
// The arrays of one result.
struct Fields {
    u8 *data, *scale, *offset, *global_scale;

    static Fields first(const Operands& o) { return {o.data, o.scale, o.offset, o.global_scale}; }
    static Fields second(const Operands& o) {
        return {o.second_data, o.second_scale, o.second_offset, o.second_global_scale};
    }
};

inline double scalar(const u8* array, i64 dtype, i64 at = 0) {
    switch (dtype) {
        case FLOAT16: return widen<FLOAT16>(read<u16>(array + 2 * at), 0);
        case BFLOAT16: return widen<BFLOAT16>(read<u16>(array + 2 * at), 0);
        case FLOAT32: return read<float>(array + 4 * at);
        case FLOAT64: return read<double>(array + 8 * at);
        case INT8: return read<signed char>(array + at);
        case INT16: return read<short>(array + 2 * at);
        case INT32: return read<int>(array + 4 * at);
        case INT64: return read<i64>(array + 8 * at);
        case BITS8: return array[at];
        case BITS16: return read<u16>(array + 2 * at);
        case BITS32: return read<u32>(array + 4 * at);
        default: return read<u64>(array + 8 * at);
    }
}

// Hands out a thread's memory, in whole cache lines.
struct Arena {
    u8* memory;
    i64 used = 0;

    template <typename T> T* take(i64 count) {
        u64 address = (u64)memory + used;
        used += round_up(count * sizeof(T), 64);
        return (T*)address;
    }
    template <typename T> T* buffer(i64 count) { return take<T>(count ? count + SLACK : 0); }
};

// A kernel is a struct that begins with its plan, its operands and an Arena, from which its other
// members take their memory.
#define KERNEL(name, Kernel, Plan, method) \
    EXPORT i64 name(const void* plan, const Operands& operands, i64 item, u8* memory) { \
        Kernel kernel = {*(const Plan*)plan, operands, {memory}}; \
        if (memory) kernel.method(item); \
        return kernel.arena.used; \
    }
"""
