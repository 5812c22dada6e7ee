/* A test double of a CPython release that memtrace does not know. Link it into a program. */
const unsigned long Py_Version = 0x036300f0;
char _PyRuntime[4096], PyCode_Type[512];
void _PyEval_EvalFrameDefault(void) {}
