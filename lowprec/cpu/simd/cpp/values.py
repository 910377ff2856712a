"""Pieces of strided arrays of any float dtype, to rows of float32 and back, and their rotation."""

VALUES = r"""
template <Dtype TYPE> struct Stored {
    static constexpr int BYTES = TYPE == FLOAT64 ? 8 : TYPE == FLOAT32 ? 4 : 2;

    static float get(const u8* at) {
        if constexpr (BYTES == 2) return widen<TYPE>(read<u16>(at), 0);
        else return TYPE == FLOAT64 ? (float)read<double>(at) : read<float>(at);
    }
    static void put(u8* at, float value) {
        if constexpr (BYTES == 2) write<u16>(at, round_to<TYPE>(value));
        else if constexpr (BYTES == 4) write(at, value);
        else write<double>(at, value);
    }
    static float largest() { return largest_of<TYPE>(); }
};

template <typename F> inline void as_dtype(i64 dtype, F body) {
    if (dtype == FLOAT32) body(Stored<FLOAT32>());
    else if (dtype == BFLOAT16) body(Stored<BFLOAT16>());
    else if (dtype == FLOAT16) body(Stored<FLOAT16>());
    else body(Stored<FLOAT64>());
}

// `count` values that are `step` bytes apart.
APART void load_line(float* values, const u8* line, i64 dtype, i64 step, i64 count) {
    as_dtype(dtype, [=](auto type) {
        if (step == type.BYTES) {
            SIMD for (i64 i = 0; i < count; i++) values[i] = type.get(line + i * type.BYTES);
        } else {
            for (i64 i = 0; i < count; i++) values[i] = type.get(line + i * step);
        }
    });
}

APART void store_line(const float* values, u8* line, i64 dtype, i64 step, i64 count, bool clamps) {
    as_dtype(dtype, [=](auto type) {
        float largest = clamps ? type.largest() : __builtin_inff();
        if (step == type.BYTES) {
            SIMD for (i64 i = 0; i < count; i++)
                type.put(line + i * type.BYTES, saturate(values[i], largest));
        } else {
            for (i64 i = 0; i < count; i++) type.put(line + i * step, saturate(values[i], largest));
        }
    });
}

// Calls `line` for each row of a piece, or `strip` for some rows whose columns lie in lines.
template <typename Line, typename Strip>
inline void walk(const Strided& array, Piece piece, i64 pitch, Line line, Strip strip) {
    auto [size, step] = array.rows.each[0];
    for (i64 done = 0, rows; done < piece.height; done += rows) {
        rows = min(piece.height - done, size - (piece.row + done) % size);
        i64 start = array.rows.offset_of(piece.row + done) + piece.column * array.column_step;
        if (array.is_turned && rows > 1) {
            strip(done * pitch, start, step, rows = min<i64>(rows, TURNED_ROWS));
        } else if (pitch == piece.width && step == pitch * array.column_step) {
            line(done * pitch, start, rows * pitch);
        } else {
            for (i64 i = 0; i < rows; i++) line((done + i) * pitch, start + i * step, piece.width);
        }
    }
}

// Rows are `pitch` apart, which is at least their width rounded up to 8. Their ends are undefined.
APART void load(const Strided& array, const u8* base, Piece piece, float* values, i64 pitch) {
    auto line = [&](i64 at, i64 start, i64 count) {
        load_line(values + at, base + start, array.dtype, array.column_step, count);
    };
    walk(array, piece, pitch, line, [&](i64 at, i64 start, i64 step, i64 rows) {
        float columns[8][TURNED_ROWS] = {};
        for (i64 first = 0; first < piece.width; first += 8) {
            for (i64 i = 0; i < min<i64>(piece.width - first, 8); i++) {
                const u8* column = base + start + (first + i) * array.column_step;
                for (i64 byte = 0; byte < min<i64>(rows * step, 256); byte += 64)
                    __builtin_prefetch(column + 8 * array.column_step + byte);
                load_line(columns[i], column, array.dtype, step, rows);
            }
            for (i64 row = 0; row < rows; row += 8) {
                float* target = values + at + row * pitch + first;
                transpose(&columns[0][row], TURNED_ROWS, target, pitch, rows - row);
            }
        }
    });
}

// Of what lies further on in memory, which later pieces need if the array is contiguous.
inline Fetcher fetcher_after(const Strided& array, const u8* base, Piece piece) {
    u64 step = array.column_step, row = (u64)base + array.rows.offset_of(piece.row);
    return {row + piece.column * step, step <= 8 ? 8 * step : 0};
}

// The piece where it lies, if that is just what loading it would give.
inline const float* float_rows(const Strided& array, const u8* base, Piece piece, i64 pitch) {
    auto [size, step] = array.rows.each[0];
    if (array.dtype != FLOAT32 || array.column_step != 4 || piece.width != pitch) return nullptr;
    bool is_even = step == 4 * pitch && piece.row % size + piece.height <= size;
    if (piece.height > 1 && !is_even) return nullptr;
    return (const float*)(base + array.rows.offset_of(piece.row)) + piece.column;
}

// It reads whole eights of rows.
APART void store(const Strided& array, u8* base, Piece piece, const float* values, i64 pitch,
                 bool clamps) {
    auto line = [&](i64 at, i64 start, i64 count) {
        store_line(values + at, base + start, array.dtype, array.column_step, count, clamps);
    };
    walk(array, piece, pitch, line, [&](i64 at, i64 start, i64 step, i64 rows) {
        float columns[8][TURNED_ROWS];
        for (i64 first = 0; first < piece.width; first += 8) {
            const float* own = values + at + first;
            for (i64 row = 0; row < rows; row += 8)
                transpose(own + row * pitch, pitch, &columns[0][row], TURNED_ROWS, 8);
            for (i64 i = 0; i < min<i64>(piece.width - first, 8); i++) {
                u8* column = base + start + (first + i) * array.column_step;
                __builtin_prefetch(column + 8 * array.column_step, 1);
                store_line(columns[i], column, array.dtype, step, rows, clamps);
            }
        }
    });
}

// In the order of `cpu.reference.rotation`. A row's last run is left as it is if it is short.
APART void rotate(float* values, i64 pitch, Piece piece, i64 run, bool is_inverse) {
    float norm = (__builtin_ctz(run) % 2 ? 0x1.6a09e6p-1f : 1) / (1 << __builtin_ctz(run) / 2);
    Floats8 factors[128 / 8];
    for (int i = 0; i < run; i++)
        factors[i / 8][i % 8] =
            (SIGNS_WITHIN_16 >> i % 16 ^ SIGNS_OF_SIXTEENS >> i / 16) & 1 ? -norm : norm;
    for (i64 row = 0; row < piece.height; row++) {
        Floats8* eights = (Floats8*)(values + row * pitch);
        i64 each = run / 8, count = piece.width / run * each;
        for (i64 i = 0; i < count; i++) {
            Floats8 own = is_inverse ? eights[i] : eights[i] * factors[i & (each - 1)];
            unrolled<3>([&](auto power) {
                constexpr int D = 1 << power;
                Floats8 partners = shuffled(own, own, [](int lane) { return lane ^ D; });
                own = partners + shuffled(own, -own, [](int l) { return l & D ? 8 + l : l; });
            });
            eights[i] = own;
        }
        for (i64 distance = 1; distance < each; distance *= 2) {
            for (i64 pair = 0; pair < count / 2; pair++) {
                i64 i = pair + (pair & -distance);
                Floats8 low = eights[i], high = eights[i + distance];
                eights[i] = low + high, eights[i + distance] = low - high;
            }
        }
        for (i64 i = 0; i < count * is_inverse; i++) eights[i] *= factors[i & (each - 1)];
    }
}

// With a `run`, the values are rotated, and rounded to the array's dtype where they fit.
APART void load_rotated(const Strided& array, const u8* base, Piece piece, i64 run, float* values,
                        i64 pitch) {
    load(array, base, piece, values, pitch);
    if (!run) return;
    rotate(values, pitch, piece, run, false);
    i64 count = piece.height * pitch;
    if (array.dtype == BFLOAT16) {
        SIMD for (i64 i = 0; i < count; i++)
            values[i] = widen<BFLOAT16>(round_to<BFLOAT16>(values[i]), 0);
    } else if (array.dtype == FLOAT16) {
        SIMD for (i64 i = 0; i < count; i++) {
            float rounded = widen<FLOAT16>(round_to<FLOAT16>(values[i]), 0);
            values[i] = is_finite(rounded) ? rounded : values[i];
        }
    }
}

// Calls `body` for each of an item's pieces. None lies in two matrices, or in two tensors.
template <typename F> inline void for_pieces(const Cut& cut, i64 item, F body) {
    i64 down = ceil_div(cut.rows, cut.height);
    i64 across = max<i64>(ceil_div(cut.length, cut.width), 1);
    i64 first = item * cut.pieces_each, last = min(first + cut.pieces_each, cut.pieces);
    i64 column = first % across * cut.width, row = first / across % down * cut.height;
    i64 top = first / across / down * cut.rows;
    for (i64 number = first; number < last; number++) {
        i64 height = min(cut.height, cut.rows - row), width = min(cut.width, cut.length - column);
        body(Piece{top + row, height, column, width});
        if ((column += cut.width) < cut.length) continue;
        column = 0;
        if ((row += cut.height) >= cut.rows) row = 0, top += cut.rows;
    }
}
"""
