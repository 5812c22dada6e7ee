/* A library with a private, prefixed jemalloc, as Arrow has. It holds the program's main too. */
#include "handshake.h"

void *je_hidden_mallocx(size_t, int), *je_hidden_rallocx(void *, size_t, int), *je_hidden_malloc(size_t);
void je_hidden_sdallocx(void *, size_t, int), je_hidden_free(void *);

SITE static void site_kept(void) { CHECK(je_hidden_rallocx(je_hidden_mallocx(100, 0), 5000, 0)); }
SITE static void site_freed(void) { je_hidden_sdallocx(je_hidden_mallocx(64, 0), 64, 0), je_hidden_free(je_hidden_malloc(9)); }

int main(void)
{
    say_and_wait("ready");
    for (int round = 0; round < 100; round++)
        site_kept(), site_freed();
    say_and_wait("done");
}
