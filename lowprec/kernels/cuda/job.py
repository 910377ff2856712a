"""What a launch is told about each of its tensors. `Framing.pack` writes the same fields."""

OPERANDS = r"""
// Pointers and numbers, in slots named by constants. A slot of -1 is an absent operand.
struct Operands {
    u64 slots[OPERAND_COUNT];

    u64 number(int slot) const { return slots[slot]; }

    template <typename T> T* array(int slot) const {
        T* pointer = (T*)slots[slot];
        __builtin_assume(__isGlobal(pointer));
        return pointer;
    }

    float scalar(int slot, Dtype type, Index at = 0) const {
        switch (type) {
            case FLOAT16: return widen<FLOAT16>(array<u16>(slot)[at], 0);
            case BFLOAT16: return widen<BFLOAT16>(array<u16>(slot)[at], 0);
            case FLOAT32: return array<float>(slot)[at];
            case FLOAT64: return array<double>(slot)[at];
            case INT8: return array<signed char>(slot)[at];
            case INT16: return array<short>(slot)[at];
            case INT32: return array<int>(slot)[at];
            case INT64: return array<i64>(slot)[at];
            case BITS8: return array<u8>(slot)[at];
            case BITS16: return array<u16>(slot)[at];
            case BITS32: return array<u32>(slot)[at];
            default: return array<u64>(slot)[at];
        }
    }

    i64 index(int slot, Dtype type, i64 at) const {
        return type == INT64 ? array<i64>(slot)[at] : array<int>(slot)[at];
    }

    bool is_noop() const { return NOOP >= 0 && scalar(NOOP, NOOP_DTYPE) != 0; }

    bool has_delayed_scale() const { return MULTIPLIER >= 0 && *array<float>(MULTIPLIER) != 0; }
};

// Index is 64 bits wide where a job needs it, and otherwise 32, which halves the arithmetic.
// Either way a number takes 8 bytes of the parameters. Addresses are always worked out in 64 bits.
struct alignas(8) Number {
    Index value;
    operator Index() const { return value; }
};

struct Division {
    Index quotient, remainder;
};

// Division by a number known only at run time, as one multiplication.
struct Divisor {
    u64 value, reciprocal;  // The reciprocal is (2^64 - 1) / value.

    Division divide(Unsigned dividend) const {
        Unsigned quotient = sizeof(Index) == 8 ? __umul64hi(dividend, reciprocal)
                                               : __umulhi(dividend, reciprocal >> 32);
        Unsigned divisor = value, remainder = dividend - quotient * divisor;
        if (remainder >= divisor) quotient += 1, remainder -= divisor;
        return {Index(quotient), Index(remainder)};
    }
};
"""

SCALE_POSITION = r"""
inline Unsigned scale_position(Order order, Unsigned padded_rows, Unsigned padded_columns,
                               Unsigned matrix, Unsigned row, Unsigned column) {
    Unsigned start = matrix * padded_rows * padded_columns;
    if (order == ROW_MAJOR) return start + row * padded_columns + column;
    if (order == COLUMN_MAJOR) return start + column * padded_rows + row;
    u32 within_tile = (u32)row % 32 * 16 + (u32)row % 128 / 32 * 4 + (u32)column % 4;
    return start + row / 128 * 128 * padded_columns + column / 4 * 512 + within_tile;
}
"""

JOB = r"""
static_assert(THREADS % 32 == 0, "shuffles need whole warps");
static_assert(WIDTH == 8 || WIDTH == 16, "a chunk holds 8 or 16 values");
static_assert(GROUP % WIDTH == 0, "a chunk must lie within one block");

// A batch of matrices whose blocks run along the rows, and the grid of its scales.
struct Extent {
    Number rows, length, groups, padded_rows, padded_groups;
};

struct Job {
    Operands operands;
    Divisor across, down, segments;  // How the kernel's walk is numbered.
    Number rows_per_tensor;          // Where results are stacked.
    // The count of matrices, the size of each dimension, and the count of any stacked tensors.
    Number batch[1 + BATCH_DIMS + STACKED];
    Number strides[VIEWS][2 + BATCH_DIMS];  // Of x, then of the others: column, row and batch.
    Extent extents[SIDES];

    Index tensors() const { return STACKED ? batch[BATCH_DIMS + STACKED].value : 1; }
};
static_assert(sizeof(Job) == ARGUMENT_BYTES, "Python packs another Job");

// Jobs travel as kernel parameters, so a launch copies nothing and a graph can capture it.
struct JobTable {
    Job jobs[JOBS];
    u32 first_blocks[JOBS];

    // The job that a block works on; `block` becomes its number within that job.
    const Job& find(u32& block) const {
        int index = 0;
        for (int step = JOBS / 2; step > 0; step /= 2)
            if (first_blocks[index + step] <= block) index += step;
        if (JOBS > 1) block -= first_blocks[index];
        return jobs[index];
    }
};
static_assert((JOBS & (JOBS - 1)) == 0, "the search for a job halves the table");
static_assert(sizeof(JobTable) == JOBS * ARGUMENT_BYTES + (JOBS + JOBS % 2) * 4,
              "Python packs another JobTable");

// A result's blocks run along the rows that were loaded (straight) or down the columns (turned).
template <bool TURNED> struct Side {
    static constexpr bool IS_TURNED = TURNED;
    static constexpr int DATA = TURNED ? TURNED_DATA : STRAIGHT_DATA;
    static constexpr int SCALE = TURNED ? TURNED_SCALE : STRAIGHT_SCALE;
    static constexpr int OFFSET = TURNED ? TURNED_OFFSET : STRAIGHT_OFFSET;
    static constexpr int GLOBAL_SCALE = TURNED ? TURNED_GLOBAL_SCALE : STRAIGHT_GLOBAL_SCALE;
    static constexpr int AXIS = TURNED ? TURNED_AXIS : STRAIGHT_AXIS;  // Negated; 0 if unused.

    static const Extent& extent(const Job& job) { return job.extents[TURNED ? SIDES - 1 : 0]; }
};
using Straight = Side<false>;
using Turned = Side<true>;

constexpr Index NO_ROW = Index(1) << (8 * sizeof(Index) - 2);

// Where a chunk lies. It has `count` real values: fewer than WIDTH at an edge, none beyond it.
struct Place {
    Index matrix, row, column;
    int count;

    Index row_number(const Extent& extent) const { return matrix * extent.rows + row; }
    Index group() const { return GROUP ? (Unsigned)column / (GROUP ? GROUP : 1) : 0; }
};

// Which of the stacked tensors a chunk is in. The chunk must have values.
template <typename S> inline Index tensor_of(const Job& job, const Place& place) {
    if (!STACKED) return 0;
    // With both directions a matrix lies within one tensor, and rows are those of axis -1.
    Index row = Straight::AXIS && Turned::AXIS
                    ? place.matrix * Side<Turned::AXIS == 1>::extent(job).rows
                    : place.row_number(S::extent(job));
    return row / job.rows_per_tensor;
}

inline int count_before(Index end, Index column) {
    if (ALIGNED) return column < end ? WIDTH : 0;
    return column >= end ? 0 : end - column < WIDTH ? end - column : WIDTH;
}
"""
