/* Lets a test attach before the work, and look before the exit. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SITE __attribute__((noinline))
#define CHECK(condition) ((condition) ? (void)0 : (printf("failed: %s\n", #condition), exit(1)))

static inline void say_and_wait(const char *word)
{
    char answer;
    printf("%s\n", word);
    fflush(stdout);
    if (read(0, &answer, 1) != 1)
        exit(0);
}
