/* Prints one row of memtrace's table of CPython layouts, for the headers that it is built with. */
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <stdio.h>

#define MINOR PY_MINOR_VERSION
#include <pycore_pystate.h>
#if MINOR >= 9
#include <pycore_interp.h>
#include <pycore_runtime.h>
#endif
#if MINOR >= 11
#include <pycore_dict.h>
#include <pycore_frame.h>
#endif
#if MINOR >= 14
#include <pycore_interpframe_structs.h>
#endif

#define ROW(name, format, value) printf("        " name ": " format ",\n", (size_t)(value))
#define FIXED(name, type, field) ROW(name, "Fixed(%zu)", offsetof(type, field))

/* From 3.13 on, an interpreter publishes its offsets, which may change in a patch release. */
#if MINOR >= 13
#define FIELD(name, type, field, published) ROW(name, "Published(%zu)", offsetof(_Py_DebugOffsets, published))
#else
#define FIELD(name, type, field, published) FIXED(name, type, field)
#endif

static void print_threads(void)
{
    FIELD("runtime_interpreters", _PyRuntimeState, interpreters.head, runtime_state.interpreters_head);
#if MINOR >= 11
    FIELD("interpreter_threads", PyInterpreterState, threads.head, interpreter_state.threads_head);
#else
    FIXED("interpreter_threads", PyInterpreterState, tstate_head);
#endif
    FIELD("thread_next", PyThreadState, next, thread_state.next);
    FIELD("thread_id", PyThreadState, thread_id, thread_state.thread_id);
#if MINOR == 11 || MINOR == 12
    FIXED("thread_frame", PyThreadState, cframe);
    ROW("cframe_frame", "Some(%zu)", offsetof(_PyCFrame, current_frame));
#else
    FIELD("thread_frame", PyThreadState, frame, thread_state.current_frame);
    puts("        cframe_frame: None,");
#endif
}

static void print_frames(void)
{
#if MINOR >= 11
    FIELD("frame_previous", _PyInterpreterFrame, previous, interpreter_frame.previous);
    FIELD("frame_code", _PyInterpreterFrame, f_code, interpreter_frame.executable);
    FIELD("frame_position", _PyInterpreterFrame, prev_instr, interpreter_frame.instr_ptr);
#else
    FIXED("frame_previous", PyFrameObject, f_back);
    FIXED("frame_code", PyFrameObject, f_code);
    FIXED("frame_position", PyFrameObject, f_lasti);
#endif
#if MINOR >= 12
    FIELD("frame_kind", _PyInterpreterFrame, owner, interpreter_frame.owner);
#if MINOR >= 14
    ROW("kind", "FrameKind::ShimFromOwner(%zu)", FRAME_OWNED_BY_INTERPRETER);
#else
    ROW("kind", "FrameKind::ShimFromOwner(%zu)", FRAME_OWNED_BY_CSTACK);
#endif
#elif MINOR == 11
    FIXED("frame_kind", _PyInterpreterFrame, is_entry);
    puts("        kind: FrameKind::EntryFlag,");
#else
    puts("        frame_kind: Fixed(0),\n        kind: FrameKind::AlwaysEntry,");
#endif
}

static void print_code(void)
{
    FIELD("code_file", PyCodeObject, co_filename, code_object.filename);
    FIELD("code_name", PyCodeObject, co_name, code_object.name);
    FIELD("code_first_line", PyCodeObject, co_firstlineno, code_object.firstlineno);
#if MINOR >= 10
    FIELD("code_lines", PyCodeObject, co_linetable, code_object.linetable);
#else
    FIXED("code_lines", PyCodeObject, co_lnotab);
#endif
#if MINOR >= 11
    FIELD("code_instructions", PyCodeObject, co_code_adaptive, code_object.co_code_adaptive);
#else
    puts("        code_instructions: Fixed(0),");
#endif
}

static void print_objects(void)
{
    FIELD("object_type", PyObject, ob_type, pyobject.ob_type);
    FIELD("bytes_length", PyVarObject, ob_size, bytes_object.ob_size);
    FIELD("bytes_data", PyBytesObject, ob_sval, bytes_object.ob_sval);
    FIELD("string_length", PyASCIIObject, length, unicode_object.length);
    FIELD("string_state", PyASCIIObject, state, unicode_object.state);
    ROW("ascii_data", "%zu", sizeof(PyASCIIObject));
    ROW("unicode_data", "%zu", sizeof(PyCompactUnicodeObject));
#if MINOR >= 13
    ROW("free_threaded_flag", "Some(%zu)", offsetof(_Py_DebugOffsets, free_threaded));
#else
    puts("        free_threaded_flag: None,");
#endif
}

#define MEMBER(name, type, field) ROW("    " name, "%zu", offsetof(type, field))

static void print_containers(void)
{
    MEMBER("list_items", PyListObject, ob_item);
    MEMBER("tuple_items", PyTupleObject, ob_item);
    MEMBER("dict_used", PyDictObject, ma_used);
    MEMBER("dict_keys", PyDictObject, ma_keys);
    MEMBER("dict_values", PyDictObject, ma_values);
#if MINOR >= 11
    MEMBER("keys_count", PyDictKeysObject, dk_nentries);
    MEMBER("keys_indices", PyDictKeysObject, dk_indices);
    MEMBER("values_items", PyDictValues, values);
#else
    /* From Objects/dict-common.h, which is not installed. */
    puts("            keys_count: 32,\n            keys_indices: 40,\n            values_items: 0,");
#endif
    MEMBER("set_used", PySetObject, used);
    MEMBER("set_mask", PySetObject, mask);
    MEMBER("set_table", PySetObject, table);
}

static void print_types(void)
{
    MEMBER("type_name", PyTypeObject, tp_name);
    MEMBER("type_bytes", PyTypeObject, tp_basicsize);
    MEMBER("type_item_bytes", PyTypeObject, tp_itemsize);
    MEMBER("type_flags", PyTypeObject, tp_flags);
    MEMBER("type_base", PyTypeObject, tp_base);
    MEMBER("type_members", PyTypeObject, tp_members);
    MEMBER("type_dict", PyTypeObject, tp_dict);
    MEMBER("type_dict_offset", PyTypeObject, tp_dictoffset);
    MEMBER("type_weak_list_offset", PyTypeObject, tp_weaklistoffset);
    MEMBER("type_shared_keys", PyHeapTypeObject, ht_cached_keys);
}

static void print_functions(void)
{
    MEMBER("function_code", PyFunctionObject, func_code);
    MEMBER("function_defaults", PyFunctionObject, func_defaults);
    MEMBER("function_keyword_defaults", PyFunctionObject, func_kwdefaults);
    MEMBER("function_closure", PyFunctionObject, func_closure);
#if MINOR >= 11
    MEMBER("frame_locals", _PyInterpreterFrame, localsplus);
    MEMBER("frame_data", PyFrameObject, f_frame);
    MEMBER("generator_frame", PyGenObject, gi_iframe);
    ROW("    code_variables", "&[%zu]", offsetof(PyCodeObject, co_localsplusnames));
#else
    MEMBER("frame_locals", PyFrameObject, f_localsplus);
    puts("            frame_data: 0,\n            generator_frame: 0,");
    printf("            code_variables: &[%zu, %zu, %zu],\n", offsetof(PyCodeObject, co_varnames),
           offsetof(PyCodeObject, co_cellvars), offsetof(PyCodeObject, co_freevars));
#endif
}

static void print_stacks(void)
{
#if MINOR >= 11
    MEMBER("frame_fields_end", PyFrameObject, _f_frame_data);
    MEMBER("frame_state", PyGenObject, gi_frame_state);
    puts("            frame_stack: 0,");
#else
    MEMBER("frame_fields_end", PyFrameObject, f_gen);
#if MINOR == 10
    MEMBER("frame_state", PyFrameObject, f_state);
#else
    MEMBER("frame_state", PyFrameObject, f_executing);
#endif
    MEMBER("frame_stack", PyFrameObject, f_valuestack);
#endif
#if MINOR >= 14
    MEMBER("frame_top", _PyInterpreterFrame, stackpointer);
#elif MINOR >= 11
    MEMBER("frame_top", _PyInterpreterFrame, stacktop);
#elif MINOR == 10
    MEMBER("frame_top", PyFrameObject, f_stackdepth);
#else
    MEMBER("frame_top", PyFrameObject, f_stacktop);
#endif
}

int main(void)
{
    puts("    Layout {");
    ROW("minor", "%zu", MINOR);
    print_threads();
    print_frames();
    print_code();
    print_objects();
    puts("        objects: Objects {");
    print_types();
    print_containers();
    print_functions();
    print_stacks();
    puts("        },\n    },");
    return 0;
}
