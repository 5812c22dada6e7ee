/* A test double of libnvidia-ml: two cards of 24 GiB, on each of which others have taken 1 GiB. */
#include <stdio.h>

struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { return *card = index + 1, 0; }
int nvmlDeviceGetName(long card, char *name, unsigned room) { return snprintf(name, room, "Test Double"), 0; }
int nvmlDeviceGetUUID(long card, char *uuid, unsigned room) { return snprintf(uuid, room, "GPU-%ld", card), 0; }

int nvmlDeviceGetMemoryInfo_v2(long card, struct memory *memory)
{
    *memory = (struct memory){memory->version, 24ul << 30, 0, 23ul << 30, 1ul << 30};
    return 0;
}
