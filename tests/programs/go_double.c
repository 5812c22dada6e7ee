/* A test double of a Go library: it has only the section by which Go's are known. */
__attribute__((section(".go.buildinfo"), used)) static const char build_info[] = "double";
void go_function(void) {}
