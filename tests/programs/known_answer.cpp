// The C++ sites of known_answer.c.
#include "handshake.h"
#include <new>
#include <vector>

namespace {
struct alignas(128) Aligned { char bytes[256]; };
void *volatile sink;
volatile size_t too_much = size_t{1} << 62;
}

SITE void site_new() { sink = new char[48], delete[] static_cast<char *>(sink), sink = new char[48]; }
SITE void site_aligned_new() { sink = new Aligned; }

SITE void site_vector()
{
    auto numbers = new std::vector<int>;
    for (int number = 0; number < 100; number++)
        numbers->push_back(number);
    sink = numbers;
}

SITE void site_exception()
{
#ifndef NEVER_THROW
    try {
        sink = operator new(too_much);
        CHECK(false);
    } catch (const std::bad_alloc &) {
    }
#endif
}

extern "C" void cpp_sites() { site_new(), site_aligned_new(), site_vector(), site_exception(); }

// In a static program, the first exception allocates the unwinder's tables for good.
static const bool has_thrown = (site_exception(), true);
