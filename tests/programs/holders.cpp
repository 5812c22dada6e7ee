// Leaks in many ways at once. Each function that begins with to_ leaks a block a step.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <thread>
#include <unistd.h>
#include <vector>

#define LEAKER extern "C" __attribute__((noinline))

struct Sample {
    virtual ~Sample() = default;
    char values[1500] = {1};
};

struct Peer {
    virtual ~Peer() = default;
    std::shared_ptr<Peer> other;
    char values[1600] = {1};
};

struct Link {
    Link *previous;
    char values[1700];
};

namespace app {
std::vector<std::unique_ptr<Sample>> samples;
}
static std::map<int, void *> by_step;
static Link *volatile newest;
static void *volatile passing;

LEAKER void to_vector() { app::samples.push_back(std::make_unique<Sample>()); }

LEAKER void to_map(int step) { by_step[step] = calloc(1, 1800); }

LEAKER void to_chain() { newest = new Link{newest, {1}}; }

LEAKER void to_cycle()
{
    auto first = std::make_shared<Peer>(), second = std::make_shared<Peer>();
    first->other = second;
    second->other = first;
}

LEAKER void to_nowhere()
{
    passing = calloc(1, 1900);
    passing = nullptr;
}

LEAKER void to_thread()
{
    std::vector<void *> mine;
    passing = &mine;
    for (;; usleep(5000))
        mine.push_back(calloc(1, 2000));
}

int main()
{
    puts("ready");
    fflush(stdout);
    getchar();
    std::thread(to_thread).detach();
    for (int step = 0;; step++, usleep(5000)) {
        to_vector();
        to_map(step);
        to_chain();
        to_cycle();
        to_nowhere();
        printf("step %d\n", step);
        fflush(stdout);
    }
}
