//! Loading modules and libraries, and finding kernels and variables in them.

use std::convert::identity;
use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use crate::entry::Call;
use crate::error::*;
use crate::module::{Image, Kernel, Library, check_name};
use crate::ptr::{Ptr, narrow};
use crate::table::Handle;

const LAZY_LOADING: u32 = 2;

fn from_memory(d: &Call, data: Ptr<c_char>) -> Result<Image> {
    d.image(data.text()?.to_bytes())
}

fn from_file(d: &Call, path: Ptr<c_char>) -> Result<Image> {
    d.image(&std::fs::read(OsStr::from_bytes(path.text()?.to_bytes())).map_err(|_| FILE_NOT_FOUND)?)
}

fn module(
    d: &mut Call,
    read: fn(&Call, Ptr<c_char>) -> Result<Image>,
    source: Ptr<c_char>,
) -> Result<Handle> {
    let (context, image) = (d.current()?, read(d, source)?);
    d.load_module(context, image, 0)
}

fn library(
    d: &mut Call,
    read: fn(&Call, Ptr<c_char>) -> Result<Image>,
    source: Ptr<c_char>,
) -> Result<Handle> {
    let image = read(d, source)?;
    Ok(d.libraries.add(Library {
        image,
        kernels: Default::default(),
        managed: None,
    }))
}

/// Gives a variable's address and size, of which the caller must want at least one.
fn describe<W>(d: &Call, address: u64, outs: [Ptr<W>; 2], fit: fn(u64) -> W) -> Result {
    let [out, out_size] = outs;
    valid(!out.is_null() || !out_size.is_null())?;
    out.offer(fit(address));
    out_size.offer(fit(d.space.find(address)?.1.size));
    Ok(())
}

fn library_variable(d: &mut Call, library: Handle, name: Ptr<c_char>) -> Result<u64> {
    let context = d.current()?;
    let module = d.library_module(library, context)?;
    d.variable(module, name.text()?)
}

/// By `CUfunction_attribute`: threads, registers, PTX and binary versions, dynamic shared memory.
fn attribute(d: &Call, function: Handle, which: u32) -> Result<i32> {
    require(
        d.functions.contains_key(&function) || d.kernels.contains_key(&function),
        INVALID_HANDLE,
    )?;
    match which {
        0 => Ok(1024),
        4 => Ok(32),
        5 | 6 => Ok(80),
        8 => Ok(48 << 10),
        1..=15 => Ok(0),
        _ => Err(INVALID_VALUE),
    }
}

api! {
    fn cuModuleLoad(out: Ptr<Handle>, path: Ptr<c_char>) |d| {
        out.fill(|| module(d, from_file, path))
    };
    fn cuModuleLoadData / cuModuleLoadDataEx / cuModuleLoadFatBinary(
        out: Ptr<Handle>, data: Ptr<c_char>,
    ) |d| {
        out.fill(|| module(d, from_memory, data))
    };
    fn cuModuleUnload(handle: Handle) |d| {
        require(d.modules.find(handle)?.library == 0, NOT_PERMITTED)?;
        d.unload_modules(|it, _| it == handle);
        Ok(())
    };
    fn cuModuleGetFunction(out: Ptr<Handle>, module: Handle, name: Ptr<c_char>) |d| {
        out.fill(|| d.function(module, name.text()?))
    };
    fn cuModuleGetGlobal(out: Ptr<u32>, size: Ptr<u32>, module: Handle, name: Ptr<c_char>) |d| {
        describe(d, d.variable(module, name.text()?)?, [out, size], narrow)
    };
    fn cuModuleGetGlobal_v2(out: Ptr<u64>, size: Ptr<u64>, module: Handle, name: Ptr<c_char>) |d| {
        describe(d, d.variable(module, name.text()?)?, [out, size], identity)
    };
    fn cuModuleGetLoadingMode(out: Ptr<u32>) |_| out.put(LAZY_LOADING);

    fn cuLibraryLoadData(out: Ptr<Handle>, data: Ptr<c_char>) |d| {
        out.fill(|| library(d, from_memory, data))
    };
    fn cuLibraryLoadFromFile(out: Ptr<Handle>, path: Ptr<c_char>) |d| {
        out.fill(|| library(d, from_file, path))
    };
    fn cuLibraryUnload(handle: Handle) |d| {
        if let Some(address) = d.libraries.take(handle)?.managed {
            d.free(address, None)?;
        }
        d.kernels.retain(|_, kernel| kernel.library != handle);
        d.unload_modules(|_, module| module.library == handle);
        Ok(())
    };
    fn cuLibraryGetModule(out: Ptr<Handle>, library: Handle) |d| {
        out.fill(|| d.current().and_then(|context| d.library_module(library, context)))
    };
    fn cuLibraryGetKernel(out: Ptr<Handle>, library: Handle, name: Ptr<c_char>) |d| {
        out.fill(|| {
            let (d, name) = (&mut **d, name.text()?);
            let kernels = &mut d.libraries.edit(library)?.kernels;
            check_name(name)?;
            Ok(*kernels.entry(name.into()).or_insert_with(|| {
                d.kernels.add(Kernel {
                    library,
                    name: name.into(),
                })
            }))
        })
    };
    fn cuLibraryGetGlobal(out: Ptr<u64>, size: Ptr<u64>, library: Handle, name: Ptr<c_char>) |d| {
        let address = library_variable(d, library, name)?;
        describe(d, address, [out, size], identity)
    };
    fn cuLibraryGetManaged(out: Ptr<u64>, size: Ptr<u64>, library: Handle, name: Ptr<c_char>) |d| {
        require(name.text()? == c"managed", NOT_FOUND)?;
        let address = match d.libraries.find(library)?.managed {
            Some(address) => address,
            None => library_variable(d, library, name)?,
        };
        describe(d, address, [out, size], identity)
    };
    fn cuKernelGetFunction(out: Ptr<Handle>, kernel: Handle) |d| out.fill(|| {
        d.kernels.find(kernel)?;
        d.current().and_then(|context| d.function_in(kernel, context))
    });
    fn cuKernelGetLibrary(out: Ptr<Handle>, kernel: Handle) |d| {
        out.put(d.kernels.find(kernel)?.library)
    };
    fn cuKernelGetName(out: Ptr<*const c_char>, kernel: Handle) |d| {
        out.put(d.kernels.find(kernel)?.name.as_ptr())
    };

    fn cuFuncGetName(out: Ptr<*const c_char>, function: Handle) |d| {
        out.put(d.functions.find(function)?.name.as_ptr())
    };
    fn cuFuncGetModule(out: Ptr<Handle>, function: Handle) |d| {
        out.put(d.functions.find(function)?.module)
    };
    fn cuFuncLoad(function: Handle) |d| d.load_function(function).map(drop);
    fn cuFuncIsLoaded(out: Ptr<u32>, function: Handle) |d| {
        out.put(d.functions.find(function)?.code.is_some().into())
    };
    fn cuFuncGetAttribute / cuKernelGetAttribute(out: Ptr<i32>, which: u32, function: Handle) |d| {
        out.put(attribute(d, function, which)?)
    };
    fn cuFuncSetAttribute(function: Handle, which: u32) |d| attribute(d, function, which).map(drop);
    fn cuKernelSetAttribute(which: u32, _value: i32, kernel: Handle) |d| {
        attribute(d, kernel, which).map(drop)
    };
}
