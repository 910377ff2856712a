"""The PTX of the tensor cores, and of keeping them fed."""

import functools

INSTRUCTIONS = r"""
static_assert(ARCH >= 80, "asynchronous copies and bfloat16 products need sm_80");

constexpr u32 EACH_HALF = 0x00010001, SIGNS = 0x80008000;

// Each is one instruction. Given constants, the compiler would make two.
inline u32 mask_and_flip(u32 value, u32 mask, u32 flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(value) : "r"(mask), "r"(flips));
    return value;
}

inline u32 choose_bits(u32 mask, u32 inside, u32 outside) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(inside) : "r"(outside), "r"(mask));
    return inside;
}

// Byte n is chosen by nibble n. Unlike in __byte_perm, a nibble's top bit spreads that byte's sign.
inline u32 choose_bytes(u32 low, u32 high, u32 nibbles) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(nibbles));
    return low;
}

// A constant that stays in a register. The assembler would otherwise set it anew for every use.
inline u32 kept_in_register(u32 constant) { return constant + threadIdx.y; }

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A warp's 16 x 8 sums gain a (16 x 16) times b (16 x 8). Lane 4g + t holds rows g and g + 8 of a,
// column g of b, the same four positions along both, and columns 2t and 2t + 1 of the sums.
template <Dtype TYPE> inline void multiply_add(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
    #define MULTIPLY_ADD(type)                                                \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (TYPE == FLOAT16) MULTIPLY_ADD("f16");
    else MULTIPLY_ADD("bf16");
}

// Four 8 x 8 matrices, as the b of two such products. Lane 8i + g points at matrix i's row g.
// Each is transposed if TURNS.
template <bool TURNS> inline void load_matrices(u32 (&words)[4], const void* row) {
    #define LOAD_MATRICES(how)                                                                 \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
                     : "r"(shared_address(row)))
    if constexpr (TURNS) LOAD_MATRICES(".trans");
    else LOAD_MATRICES("");
}

// The same the other way. It needs sm_90.
template <bool TURNS> inline void store_matrices(void* row, const u32 (&words)[4]) {
    #define STORE_MATRICES(how)                                                                \
        asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" \
                     ::"r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]),  \
                     "r"(words[3]) : "memory")
    if constexpr (TURNS) STORE_MATRICES(".trans");
    else STORE_MATRICES("");
}

// On sm_90a a warpgroup, four warps with one b in shared memory, can queue products in batches.
inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Wait for all but the last PENDING batches.
template <int PENDING> inline void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know when a queued product uses a register. These fix one in the order.
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename T, typename Array> inline void pin_all(Array& array) {
    each_of<T>(array, [](T& each) { pin(each); });
}

// What this thread has stored to shared memory becomes visible to queued products.
inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Names a matrix whose rows are 128 bytes each, with 16-byte piece p of row r at p ^ r % 8.
// Adding 1 to the name moves it on by a piece.
inline u64 name_matrix(const void* first) {
    return (shared_address(first) >> 4 & 0x3FFF) | (u64)(8 * 128 >> 4) << 32 | 1ull << 62;
}

// The same for a matrix so many pieces further on. The sum stays within the low word.
inline u64 name_beyond(u64 name, u32 pieces) { return name >> 32 << 32 | u32(name) + pieces; }

// True in one lane, once the whole warp is here. It needs sm_90.
inline bool is_elected() {
    u32 is_own;
    __syncwarp();
    asm volatile("{ .reg .pred own; elect.sync _|own, 0xFFFFFFFF; selp.u32 %0, 1, 0, own; }"
                 : "=r"(is_own));
    return is_own;
}

// A warpgroup gives up registers, for another to take. A COUNT of 0 leaves them as they are.
template <int COUNT> inline void keep_registers() {
    if constexpr (COUNT) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> inline void take_registers() {
    if constexpr (COUNT) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Start copying 16 bytes to shared memory, or zeros if they do not exist.
inline void copy_later(u32 target, const void* source, bool exists) {
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
                 "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(target),
                 "l"(source), "r"((u32)exists));
}

// The same for `valid` bytes, and zeros for the rest of BYTES. Their neighbours are wanted soon.
template <int BYTES> inline void copy_part_later(u32 target, const void* source, int valid) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target),
                 "l"(source), "n"(BYTES), "r"(valid));
}

template <int N> struct alignas(N % 4 ? 4 * (N & -N) : 16) Words {
    u32 words[N];
};

// The L2 cache gives these up first, and so keeps the operands, which are read again.
inline void store_past_cache(void* target, const Words<4>& piece) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(piece.words[0]),
                 "r"(piece.words[1]), "r"(piece.words[2]), "r"(piece.words[3]) : "memory");
}

// `valid` bytes and then zeros, from a multiple of ALIGNMENT. Below 4 it cannot be left to run.
template <int BYTES, int ALIGNMENT> inline void copy_part(u8* target, const u8* source, int valid) {
    if constexpr (ALIGNMENT >= 4) {
        #pragma unroll
        for (int at = 0; at < BYTES; at += ALIGNMENT)
            copy_part_later<ALIGNMENT>(shared_address(target) + at, source + at,
                                       max(min(valid - at, ALIGNMENT), 0));
    } else {
        Words<BYTES / 4> part = {};
        #pragma unroll
        for (int at = 0; at < BYTES; at += ALIGNMENT) {
            u32 unit = at >= valid ? 0 : ALIGNMENT == 2 ? *(const u16*)(source + at) : source[at];
            part.words[at / 4] |= unit << at % 4 * 8;
        }
        *(Words<BYTES / 4>*)target = part;
    }
}

inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all but the last PENDING batches of this thread's copies.
template <int PENDING> inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The next kernel may then start at once, if it is one that starts early.
inline void admit_next_kernel() {
    if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

inline void fetch_to_cache(const void* source) {
    if constexpr (ARCH >= 90) asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

inline void fetch_to_cache(const void* source, u32 bytes) {
    if constexpr (ARCH >= 90)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Opens each time that a number of threads have arrived. Others may wait for that, each alone.
struct Gate {
    u64 state;

    void expect(int count) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                     : "memory");
    }

    void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // The rest needs sm_90. It then also stays shut until tensor copies have brought these bytes.
    void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // At this gate in a thread block of the cluster.
    void arrive_in_block(u32 rank) {
        asm volatile("{ .reg .u32 gate; mapa.shared::cluster.u32 gate, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [gate]; }"
                     ::"r"(shared_address(this)), "r"(rank) : "memory");
    }

    // `parity` is 0 for the first opening, 1 for the second, and so on.
    void await(u32 parity) {
        #define AWAIT(how)                                                                     \
            asm volatile("{ .reg .pred open; again: mbarrier." how ".parity.shared.b64 open, " \
                         "[%0], %1; @!open bra again; }" ::"r"(shared_address(this)),          \
                         "r"(parity) : "memory")
        if constexpr (ARCH >= 90) AWAIT("try_wait");
        else AWAIT("test_wait");
    }
};

// Which of COUNT places in a ring is next, and which opening of its gate.
template <int COUNT> struct Turn {
    int place = 0;
    u32 parity = 0;

    void advance() {
        if (++place == COUNT) place = 0, parity ^= 1;
    }
};

// The driver's description of lines of bytes, of which Hopper copies a box at a time. Its 16-byte
// pieces are shuffled as products want them, and what lies outside the array comes as zeros.
struct alignas(64) TensorMap {
    u64 opaque[16];

    void prepare() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

    void fetch_to_cache(int byte, int line) const {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                     ::"l"(this), "r"(byte), "r"(line) : "memory");
    }

    // To the same place, and the same gate, in each of the cluster's first BLOCKS thread blocks.
    template <int BLOCKS> void copy_later(void* target, int byte, int line, Gate& gate) const {
        #define COPY_BOX(how, mask)                                                             \
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx" \
                         "::bytes" how " [%0], [%1, {%2, %3}], [%4]" mask ";"                   \
                         ::"r"(shared_address(target)), "l"(this), "r"(byte), "r"(line),        \
                         "r"(shared_address(&gate)), "h"(u16((1 << BLOCKS) - 1)) : "memory")
        if constexpr (BLOCKS == 1) COPY_BOX("", "");
        else COPY_BOX(".multicast::cluster", ", %5");
    }
};

// A barrier of the hardware's own, which costs less than a gate. COUNT threads take part, and only
// those that wait are held up. Numbers 0 and 1 have other uses.
template <int COUNT> inline void pass_barrier(int number) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 + number), "n"(COUNT) : "memory");
}

template <int COUNT> inline void await_barrier(int number) {
    asm volatile("bar.sync %0, %1;" ::"r"(2 + number), "n"(COUNT) : "memory");
}

// For the COUNT threads that have not ended, in each of SIZE thread blocks. Several blocks make a
// cluster, in which each can read the others' shared memory. That needs sm_90.
template <int COUNT, int SIZE = 1> inline void sync_threads() {
    if constexpr (SIZE == 1) asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int SIZE, typename T> inline const T* in_block(int rank, const T* shared) {
    if constexpr (SIZE > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
}
"""


@functools.cache
def queue_product(columns: int, tall: str, wide: str, is_tall_decoded: bool) -> str:
    """A warpgroup's `multiply_add`, on 32 bytes of each of 64 tall lines and of `columns` wide.

    PTX names each register and both types, so it is written out for each kernel. The tall operand
    is a warp's registers if it was decoded, and otherwise the name of a matrix, like the wide one.
    """
    count, is_integer, is_narrow = columns // 2, wide == "s8", "16" not in wide
    sum_type, kind, constraint = ("int", "s32", "r") if is_integer else ("float", "f32", "f")
    inputs = [f'"r"(a.{word})' for word in "xyzw"] if is_tall_decoded else ['"l"(a)']
    *a, b, adds = (f"%{count + n}" for n in range(len(inputs) + 2))
    places = [f"{{{', '.join(f'%{n}' for n in range(count))}}}"]
    places += [f"{{{', '.join(a)}}}" if is_tall_decoded else a[0], b, "adds"]
    places += ["1", "1"] * (not is_integer) + ["0"] * (not is_narrow)  # No negating or turning.
    sums = ", ".join(f'"+{constraint}"(sums[{n // 4}][{n % 4}])' for n in range(count))
    return f"""
inline void queue_product({sum_type} (&sums)[{columns // 8}][4], \
{"uint4" if is_tall_decoded else "u64"} a, u64 b, bool adds) {{
    asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, {adds}, 0; wgmma.mma_async.sync.aligned."
                 "m64n{columns}k{32 if is_narrow else 16}.{kind}.{tall}.{wide} "
                 "{", ".join(places)}; }}"
                 : {sums}
                 : {", ".join(inputs)}, "l"(b), "r"((u32)adds));
}}
"""
