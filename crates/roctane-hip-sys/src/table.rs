//! Tables of C entry points, and where they come from.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::NonNull;

/// A source of C entry points: a real library, or a simulator.
///
/// # Safety
/// Each address must be that of a function with the C signature that its name implies, and stay valid for as long
/// as the provider lives.
pub unsafe trait Provider: Send + Sync {
    /// The address of the entry point `name`.
    fn symbol(&self, name: &str) -> Option<NonNull<c_void>>;

    /// Runs on the calling thread before every call. C entry points take no context, so this is how one of several
    /// simulated machines in a process learns that the call is meant for it.
    fn enter(&self) {}

    /// The library's file, if there is one.
    fn path(&self) -> Option<&Path> {
        None
    }
}

/// Declares a table of entry points over a [`Provider`], and a module with the type of each.
///
/// It is exported so that the bindings of other ROCm libraries have the same shape.
#[macro_export]
macro_rules! function_table {
    (
        $(#[$doc:meta])*
        pub struct $table:ident, signatures in $signatures:ident;
        $(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) -> $result:ty;)*
    ) => {
        #[doc = concat!("The type of each entry point of [`", stringify!($table), "`], for those who implement one.")]
        pub mod $signatures {
            use super::*;
            $(
                #[doc = concat!("The type of `", stringify!($name), "`.")]
                pub type $name = unsafe extern "C" fn($($type),*) -> $result;
            )*
        }

        $(#[$doc])*
        #[derive(Clone)]
        pub struct $table {
            provider: ::std::sync::Arc<dyn $crate::Provider>,
            $($name: $signatures::$name,)*
        }

        #[allow(clippy::too_many_arguments)]
        impl $table {
            /// Resolves every entry point, so that a library that is too old fails here and not in mid-run.
            pub fn new(provider: ::std::sync::Arc<dyn $crate::Provider>) -> Result<Self, $crate::LoadError> {
                Ok(Self {
                    $($name: {
                        let address = $crate::LoadError::require(&*provider, stringify!($name))?.as_ptr();
                        // SAFETY: a provider promises that a name's address has that name's signature.
                        unsafe { ::std::mem::transmute::<*mut ::std::ffi::c_void, $signatures::$name>(address) }
                    },)*
                    provider,
                })
            }

            /// The library's file. A simulator has none.
            pub fn path(&self) -> Option<&::std::path::Path> {
                self.provider.path()
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`.")]
                ///
                /// # Safety
                /// The arguments must meet the C function's contract.
                #[inline]
                pub unsafe fn $name(&self, $($parameter: $type),*) -> $result {
                    self.provider.enter();
                    // SAFETY: the provider keeps the function alive, and the caller vouches for the arguments.
                    unsafe { (self.$name)($($parameter),*) }
                }
            )*
        }

        impl ::std::fmt::Debug for $table {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_struct(stringify!($table)).field("path", &self.path()).finish_non_exhaustive()
            }
        }
    };
}
