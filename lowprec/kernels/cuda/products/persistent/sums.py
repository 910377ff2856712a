"""A worker's part of a tile's totals, and its way to the stages."""

SUMS = r"""
constexpr int EIGHTS = WIDE / 8;

// Most warpgroups that both decode and scale their sums gain by taking the tensor cores in turn.
constexpr bool TAKES_TURNS = TALL == 128 && DECODES && X < 0 && !RUNS_FREELY;

inline void await_turn(u32 warp) {
    if (TAKES_TURNS) await_barrier<WORKERS>(2 + warp / 4);
}

inline void pass_turn(u32 warp) {
    if (TAKES_TURNS) pass_barrier<WORKERS>(3 - warp / 4);
}

// Where a total is. A lane has two tall lines, 8 apart, and two of every eight wide ones. Across
// the rows its tall ones share a byte, and two warps take the bytes of 32 rows in turn.
struct Spot {
    int lower, eight, second;

    int tall() const { return (ACROSS_ROWS ? 1 : 8) * lower; }
    int wide() const { return 8 * eight + second; }
    int corner() const { return 2 * lower + second; }
    int in_part() const { return eight % (PART / 8); }
};

struct Sums {
    Shared& shared;
    const Summary& summary;
    Turn<STAGES>& turn;
    u32 warp, lane, column = lane % 4 * 2;
    u32 line = ACROSS_ROWS ? warp / 2 * 32 + lane / 4 * 4 + warp % 2 * 2 : 16 * warp + lane / 4;
    float totals[EIGHTS][4] = {};

    // Those of COUNT wide lines, from the first on.
    template <int COUNT = WIDE, typename Visit> void each_total(int first, Visit visit) {
        #pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            int eight = first / 8 + i / 4;
            visit(totals[eight][i % 4], Spot{i % 4 / 2, eight, i % 2});
        }
    }

    template <typename Visit> void each_total(Visit visit) { each_total(0, visit); }

    // These read a lane's two lines together. The second does so at once, to be done in time.
    float of_wide_line(const float* values, Spot spot) const {
        float2 two = *(const float2*)(values + 8 * spot.eight + column);
        return spot.second ? two.y : two.x;
    }

    Words<2> of_tall_lines(const void* values) const {
        u64 two = ((const volatile u64*)values)[8 * warp + lane / 4];
        return {u32(two), u32(two >> 32)};
    }

    // Of what lies so many bytes into a stage.
    u64 name_in(int place, u32 bytes) const {
        return name_beyond(name_matrix(shared.stages), place * (sizeof(Stage) / 16) + bytes / 16);
    }

    u64 wide_name(int place, int first_line, int step) const {
        return name_in(place, sizeof(Stage::tall) + first_line * LINE_BYTES + step * STEP_BYTES);
    }

    // The codes of register i in a step's tall operand, which fill a T.
    template <typename T> u32 tall_codes(int place, int step, int i) const {
        using Codes = decltype(Stage::tall);
        u32 byte = (2 * step + i / 2) * 4 * sizeof(T), further = i % 2 * 8;
        const u8* own = shared.stages[place].tall.piece(line, byte / 16) + lane % 4 * sizeof(T);
        return *(const T*)(own + byte % 16 + further * 16 * Codes::PIECES);
    }

    void await_stage() const { shared.filled[turn.place].await(turn.parity); }

    void release(int place) const {
        if (SHARERS == 1) return arrive_together(shared.emptied[place]);
        if (ARRIVING_LANES > 1) shared.emptied[place].arrive();
        if (is_elected())
            for (int rank = 0; rank < SHARERS; rank++)
                if (ARRIVING_LANES == 1 || rank != blockIdx.x % SHARERS)
                    shared.emptied[place].arrive_in_block(rank);
    }
};
"""
