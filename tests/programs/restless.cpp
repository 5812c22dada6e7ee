// Threads that allocate, throw, fork and load libraries, all at once. Each step prints a checksum of their results.
#include "handshake.h"
#include <cstring>
#include <dlfcn.h>
#include <future>
#include <map>
#include <string>
#include <sys/wait.h>
#include <vector>

using Sum = unsigned long;
static volatile size_t too_much = 1ul << 60;

static Sum allocate(Sum seed)
{
    std::map<Sum, std::string> texts;
    for (Sum key = 0; key < 200; key++)
        texts[(key * 7919 + seed) % 128] += std::string(key * 3 + seed, 'a' + key % 26);
    char *grown = (char *)calloc(100, 3);
    for (size_t bytes = 600; bytes < 1 << 19; bytes *= 3)
        grown = (char *)realloc(grown, bytes), seed = seed * 31 + grown[299]++;
    free(grown);
    for (auto &[key, text] : texts)
        seed = seed * 31 + std::hash<std::string>()(text);
    return seed;
}

static Sum throw_and_catch(Sum seed)
{
    for (int turn = 0; turn < 20; turn++) {
        try {
            std::vector<char> scratch(1000 + turn, turn);
            seed += turn % 2 ? scratch.at(too_much) : (Sum) new char[too_much];
        } catch (const std::exception &error) {
            seed = seed * 31 + strlen(error.what());
        }
    }
    return seed;
}

static Sum fork_and_wait(Sum seed)
{
    int status;
    pid_t child = fork();
    if (!child)
        _exit(allocate(seed) % 251);
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

// The library has an allocator of its own, which gets probes as it comes.
static Sum load_and_unload(const char *path, Sum seed)
{
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library);
    auto get = (int (*)(void **, size_t))dlsym(library, "cudaMalloc");
    auto put = (int (*)(void *))dlsym(library, "cudaFree");
    for (int turn = 0; turn < 10; turn++) {
        void *block;
        seed = seed * 31 + get(&block, 1000 + turn);
        seed = seed * 31 + put(block);
        usleep(3000);
    }
    return seed + dlclose(library);
}

int main(int, char **argv)
{
    puts("ready");
    for (Sum step = 0;; step++) {
        Sum seed = step % 16, sum = 0;
        std::future<Sum> parts[] = {std::async(std::launch::async, allocate, seed),
                                    std::async(std::launch::async, throw_and_catch, seed),
                                    std::async(std::launch::async, fork_and_wait, seed),
                                    std::async(std::launch::async, load_and_unload, argv[1], seed)};
        for (auto &part : parts)
            sum = sum * 31 + part.get();
        printf("step %lu %lx\n", step, sum), fflush(stdout);
    }
}
