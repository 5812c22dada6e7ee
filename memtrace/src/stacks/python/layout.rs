//! Where one version of CPython keeps what memtrace reads.

#[derive(Clone, Copy)]
pub enum Offset {
    Fixed(u64),
    /// Stored this far into the interpreter's `_Py_DebugOffsets` (3.13 on).
    Published(u64),
}

/// How to tell the frames that native code called.
#[derive(Clone, Copy)]
pub enum FrameKind {
    /// Up to 3.10 each frame has an interpreter loop of its own.
    AlwaysEntry,
    EntryFlag,
    /// From 3.12 on a shim frame precedes them, whose `owner` is at least this.
    ShimFromOwner(u8),
}

/// The fields through which objects hold each other. Zero where a version has none.
#[derive(Clone, Copy)]
pub struct Objects {
    pub type_name: u64,
    pub type_bytes: u64,
    pub type_item_bytes: u64,
    pub type_flags: u64,
    pub type_base: u64,
    pub type_members: u64,
    pub type_dict: u64,
    pub type_dict_offset: u64,
    pub type_weak_list_offset: u64,
    pub type_shared_keys: u64,
    pub list_items: u64,
    pub tuple_items: u64,
    pub dict_used: u64,
    pub dict_keys: u64,
    pub dict_values: u64,
    pub keys_count: u64,
    pub keys_indices: u64,
    pub values_items: u64,
    pub set_used: u64,
    pub set_mask: u64,
    pub set_table: u64,
    pub function_code: u64,
    pub function_defaults: u64,
    pub function_keyword_defaults: u64,
    pub function_closure: u64,
    pub frame_locals: u64,
    pub frame_data: u64,
    pub generator_frame: u64,
    /// The tuples that name a frame's variables, in order.
    pub code_variables: &'static [u64],
    /// Where a frame object's own references end.
    pub frame_fields_end: u64,
    /// A byte that says whether it runs: in the frame up to 3.10, and then in its generator.
    pub frame_state: u64,
    pub frame_stack: u64,
    /// Of the value stack: a count in 3.10 to 3.13, and otherwise a pointer.
    pub frame_top: u64,
}

macro_rules! layout {
    (offsets: $($offset:ident),*; facts: $($fact:ident: $type:ty),*) => {
        #[derive(Clone, Copy)]
        pub struct Layout<O> {
            $(pub $offset: O,)*
            $(pub $fact: $type,)*
        }

        impl Layout<Offset> {
            /// `published` reads a word of `_Py_DebugOffsets`.
            pub fn resolve(&self, published: impl Fn(u64) -> Option<u64>) -> Option<Layout<u64>> {
                let value = |offset| match offset {
                    Offset::Fixed(offset) => Some(offset),
                    Offset::Published(at) => published(at).filter(|offset| *offset <= u32::MAX.into()),
                };
                Some(Layout { $($offset: value(self.$offset)?,)* $($fact: self.$fact,)* })
            }
        }
    };
}

layout! {
    offsets:
        runtime_interpreters, interpreter_threads, thread_next, thread_id, thread_frame,
        frame_previous, frame_code, frame_position, frame_kind,
        code_file, code_name, code_first_line, code_lines, code_instructions,
        object_type, bytes_length, bytes_data, string_length, string_state;
    facts:
        minor: u8,
        cframe_frame: Option<u64>,
        kind: FrameKind,
        ascii_data: u64,
        unicode_data: u64,
        free_threaded_flag: Option<u64>,
        objects: Objects
}
