"""Running a call's steps, each shared among threads an item at a time."""

THREADS = r"""
extern "C" {
void* calloc(decltype(sizeof 0), decltype(sizeof 0));
void* malloc(decltype(sizeof 0));
void free(void*);
int pthread_create(void** thread, const void*, void* (*)(void*), void*);
int pthread_detach(void* thread);
int sched_yield();
}

template <typename T> inline T load(T& shared) {
    return __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
}
template <typename T> inline T add(T& shared, int amount) {
    return __atomic_fetch_add(&shared, amount, __ATOMIC_ACQ_REL);
}
inline int exchange(int& shared, int value) {
    return __atomic_exchange_n(&shared, value, __ATOMIC_ACQ_REL);
}
inline bool replace(int& shared, int old, int value) {
    return __atomic_compare_exchange_n(&shared, &old, value, 0, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
}

struct Job {
    const Step& step;
    const Operands& operands;
    u8* memory;
    i64 bytes_each, threads, joined = 0, next_item = 0;

    static void work(void* argument) {
        Job& job = *(Job*)argument;
        i64 thread = add(job.joined, 1);
        if (thread >= job.threads) return;
        StandardFloats standard;
        u8* own = job.memory + thread * job.bytes_each;
        for (i64 item; (item = add(job.next_item, 1)) < job.step.items;)
            job.step.work(&job.step + 1, job.operands, item, own);
    }
};

// Helpers wait a few milliseconds for the next job, and then end. So none sleeps, holds a lock or
// lingers, and a caller never waits for one that has not begun.
struct Helpers {
    static constexpr int PATIENCE = 2000;
    Job* job;
    int is_taken, wanted, seats, finished, alive;

    static void wait() {
        for (int i = 0; i < 8; i++) pause();
        sched_yield();
    }

    // Each new helper starts the next, which spares the caller.
    void recruit() {
        int count = load(alive);
        if (load(seats) == 0 || count >= load(wanted) || !replace(alive, count, count + 1)) return;
        void* thread;
        if (pthread_create(&thread, nullptr, serve, this)) add(alive, -1);
        else pthread_detach(thread);
    }

    APART static void* serve(void* argument) {
        Helpers& all = *(Helpers*)argument;
        all.recruit(), all.recruit();
        for (int idle = 0; idle < PATIENCE; idle++) {
            int open = load(all.seats);
            if (open && replace(all.seats, open, open - 1))
                Job::work(all.job), add(all.finished, 1), idle = 0;
            else wait();
        }
        add(all.alive, -1);
        return nullptr;
    }

    // While they work for another thread, this one works alone.
    void share(Job& own) {
        if (exchange(is_taken, 1)) return Job::work(&own);
        int helpers = own.threads - 1;
        job = &own;
        exchange(wanted, helpers), exchange(finished, 0), exchange(seats, helpers);
        recruit();
        Job::work(&own);
        for (int seated = helpers - exchange(seats, 0); load(finished) < seated;) wait();
        exchange(is_taken, 0);
    }
} helpers;

EXPORT void forget_helpers() { helpers = {}; }

inline bool run_step(const Step& step, const Operands& operands, i64 threads, OpenMP parallel) {
    Job job = {step, operands, nullptr, step.work(&step + 1, operands, 0, nullptr)};
    job.threads = min(threads, step.most_threads);
    void* memory = malloc(job.threads * job.bytes_each + 64);
    if (!memory) return false;
    job.memory = (u8*)round_up((i64)memory, 64);
    // OpenMP would end the rest of its team if it were asked for fewer.
    if (job.threads == 1) Job::work(&job);
    else if (parallel) parallel(Job::work, &job, threads, 0);
    else helpers.share(job);
    free(memory);
    return true;
}

// Each step is followed by its plan. It returns false for want of memory.
EXPORT bool run(const Program& program, const u64* row, i64 threads, OpenMP parallel) {
    StandardFloats standard;
    u8* shared = (u8*)calloc(program.shared_bytes + 1, 1);
    const u8* next = (const u8*)(&program + 1);
    bool is_well = shared;
    for (i64 number = 0; number < program.steps && is_well; number++) {
        const Step& step = *(const Step*)next;
        next += sizeof step + step.plan_bytes;
        Operands operands;
        for (u64 i = 0; i < sizeof operands / 8; i++) {
            i64 slot = step.slots[i];
            ((u64*)&operands)[i] = slot >= 0 ? row[slot] : slot == -1 ? 0 : (u64)shared - 2 - slot;
        }
        if (!operands.noop || scalar(operands.noop, step.noop_dtype) == 0)
            is_well = run_step(step, operands, threads, parallel);
    }
    free(shared);
    return is_well;
}
"""
