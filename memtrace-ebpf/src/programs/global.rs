//! Functions that the verifier checks once, on their own, instead of again on every path that reaches them.
//!
//! Without them Linux 6.12 takes minutes over the loops that walk stacks. Such a function is `no_mangle`,
//! returns a number, and takes numbers or references to plain data, which the verifier thinks may be null.

/// Makes each reference pass a null check that the compiler cannot remove, or returns zero.
macro_rules! non_null {
    ($($name:ident),* $(; mut $($unique:ident),*)?) => {
        $(let Some($name) = $crate::global::shared($name) else { return 0 };)*
        $($(let Some($unique) = $crate::global::unique($unique) else { return 0 };)*)?
    };
}

#[inline(always)]
pub fn shared<T>(reference: &T) -> Option<&T> {
    let pointer = core::ptr::from_ref(reference);
    // SAFETY: a read of a local, which holds a valid reference.
    unsafe { core::ptr::read_volatile(&raw const pointer).as_ref() }
}

#[inline(always)]
pub fn unique<T>(reference: &mut T) -> Option<&mut T> {
    let pointer = core::ptr::from_mut(reference);
    // SAFETY: as in `shared`, and the reference is not used while the result lives.
    unsafe { core::ptr::read_volatile(&raw const pointer).as_mut() }
}
