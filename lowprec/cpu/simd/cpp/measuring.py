"""The statistics of blocks, and the amax of whole tensors."""

MEASURING = r"""
// A float's key orders as an integer, with a NaN at the end of its sign. It is its own inverse.
template <typename T> inline T key_of(T bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

enum Statistic { MAGNITUDE, HIGHEST, DEPTH };

// The key of the greatest in each span. `keys` has room for eight times as many.
template <Statistic WHICH, int FETCHES_EVERY = 32>
APART void measure_spans(const float* values, i64 spans, i64 length, int* keys, Fetcher fetcher) {
    auto eight = [&](i64 at) {
        Ints8 bits = read<Ints8>(values + at);
        return WHICH == MAGNITUDE ? bits & 0x7FFFFFFF
               : WHICH == DEPTH   ? ~key_of(bits)
                                  : key_of(bits);
    };
    by_widest(length, [&](auto width) {
        for (i64 span = 0; span < spans; span++, values += length) {
            Ints8 top = eight(0);
            for (i64 at = 0; at < length; at += width) {
                fetcher.fetch<width, FETCHES_EVERY>(span * length + at);
                Ints8 own = eight(at);
                for (int i = 8; i < width; i += 8) own = larger(own, eight(at + i));
                top = larger(top, own);
            }
            *(Ints8*)(keys + 8 * span) = top;
        }
    });
    fold<8>(keys, spans, larger);
}

// Repeating a row's last value changes no block's statistics.
inline void repeat_edge(float* values, i64 pitch, Piece piece) {
    for (i64 row = 0; row < piece.height && piece.width < pitch; row++, values += pitch)
        for (i64 i = piece.width; i < pitch; i++) values[i] = i ? values[i - 1] : 0;
}

inline void raise_to(u32* shared, u32 bits) {
    u32 seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
    while (seen < bits && !__atomic_compare_exchange_n(shared, &seen, bits, 0, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED)) {}
}

// Each tensor's amax, into zeros.
struct Measurer {
    const Measuring& plan;
    const Operands& operands;
    Arena arena;
    float* values = arena.buffer<float>(plan.cut.height * plan.cut.width);
    int* keys = arena.buffer<int>(8);

    void run(i64 item) {
        for_pieces(plan.cut, item, [&](Piece piece) {
            i64 pitch = max<i64>(round_up(piece.width, 8), 8);
            const float* source = plan.hadamard ? 0 : float_rows(plan.x, operands.x, piece, pitch);
            if (!source) load_rotated(plan.x, operands.x, piece, plan.hadamard, values, pitch);
            if (!source) repeat_edge(values, pitch, piece), source = values;
            Fetcher fetcher = fetcher_after(plan.x, operands.x, piece);
            measure_spans<MAGNITUDE, 16>(source, 1, piece.height * pitch, keys, fetcher);
            u32 amax = keys[0] > 0x7F800000 ? NAN_BITS : keys[0];
            raise_to((u32*)operands.measured + piece.row / plan.cut.rows, amax);
        });
    }

    void record(i64) {
        if (operands.statistics) write(operands.statistics, *(u32*)operands.measured);
        if (operands.history) raise_to((u32*)operands.history, *(u32*)operands.measured);
    }
};
KERNEL(measure, Measurer, Measuring, run)
KERNEL(record, Measurer, Measuring, record)
"""
