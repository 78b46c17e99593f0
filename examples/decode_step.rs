//! One decode step from Rust, with bindings that bindgen makes from the headers:
//!
//!   export BINDINGS=$PWD/build/cubinet.rs
//!   bindgen include/cubinet/cubinet.h --with-derive-default -o $BINDINGS -- -Iinclude
//!   rustc --edition 2021 -L build/lib examples/decode_step.rs -o build/decode_step
//!   LD_LIBRARY_PATH=build/lib build/decode_step
//!
//! Without a GPU, add `-L build/sim` and put that folder on the library path too.

use std::ffi::{c_void, CStr};
use std::mem::{size_of, size_of_val};
use std::ptr::{null, null_mut};

#[allow(warnings)]
mod cubinet {
    include!(env!("BINDINGS"));
}
use cubinet::*;

#[link(name = "cubinet")]
extern "C" {}

// A runtime brings its own context and memory, usually through a crate such as cudarc.
#[link(name = "libcuda.so.1", modifiers = "+verbatim")]
extern "C" {
    fn cuInit(flags: u32) -> i32;
    fn cuDevicePrimaryCtxRetain(context: *mut *mut c_void, device: i32) -> i32;
    fn cuCtxSetCurrent(context: *mut c_void) -> i32;
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> i32;
    fn cuMemcpyHtoD_v2(target: u64, source: *const c_void, bytes: usize) -> i32;
    fn cuMemcpyDtoH_v2(target: *mut c_void, source: u64, bytes: usize) -> i32;
}

const TOKENS: usize = 100;
const HEAD_DIM: usize = 128;

fn driver(result: i32) {
    assert_eq!(result, 0, "a call of the CUDA driver failed");
}

fn require(status: cubinet_status) {
    // SAFETY: the message ends in a zero, and stays until this thread's next call.
    let message = unsafe { CStr::from_ptr(cubinet_last_error()) };
    assert!(status == CUBINET_OK as cubinet_status, "{message:?}");
}

fn to_device<T>(items: &[T]) -> *mut T {
    let mut address = 0;
    // SAFETY: both sides have so many bytes.
    unsafe {
        driver(cuMemAlloc_v2(&mut address, size_of_val(items).max(1)));
        driver(cuMemcpyHtoD_v2(
            address,
            items.as_ptr().cast(),
            size_of_val(items),
        ));
    }
    address as *mut T
}

fn bf16_rows(count: usize, frequency: f32) -> Vec<u16> {
    let code = |i| ((i as f32 * frequency).sin().to_bits() >> 16) as u16;
    (0..count * HEAD_DIM).map(code).collect()
}

fn value(code: &u16) -> f64 {
    f32::from_bits(u32::from(*code) << 16).into()
}

fn expected(q: &[u16], k: &[u16], v: &[u16]) -> Vec<f64> {
    let (mut sums, mut total) = (vec![0.0; HEAD_DIM], 0.0);
    for (key, values) in k.chunks(HEAD_DIM).zip(v.chunks(HEAD_DIM)) {
        let score: f64 = q.iter().zip(key).map(|(a, b)| value(a) * value(b)).sum();
        let weight = (score / (HEAD_DIM as f64).sqrt()).exp();
        total += weight;
        for (sum, code) in sums.iter_mut().zip(values) {
            *sum += weight * value(code);
        }
    }
    sums.iter().map(|sum| sum / total).collect()
}

/// One request with one head, in a contiguous cache.
fn attend(q: &[u16], k: &[u16], v: &[u16]) -> Vec<u16> {
    let mut out = vec![0; HEAD_DIM];
    let cache = |rows: &[u16]| cubinet_cache {
        data: to_device(rows).cast(),
        ..Default::default()
    };
    let mut args = cubinet_attention_args {
        size: size_of::<cubinet_attention_args>() as u32,
        dtype: CUBINET_BF16 as cubinet_dtype,
        batch: 1,
        q_heads: 1,
        kv_heads: 1,
        head_dim: HEAD_DIM as i32,
        max_kv_len: TOKENS as i32,
        q: to_device(q).cast(),
        out: to_device(&out).cast(),
        k: cache(k),
        v: cache(v),
        kv_lens: to_device(&[TOKENS as i32]),
        ..Default::default()
    };
    let mut bytes = 0;
    // SAFETY: the buffers have the sizes that `args` states. The copy waits for the default stream.
    unsafe {
        require(cubinet_attention_workspace(&args, null(), &mut bytes));
        args.workspace = to_device(&vec![0u8; bytes as usize]).cast();
        args.workspace_bytes = bytes as u64;
        require(cubinet_attention(&args, null_mut()));
        driver(cuMemcpyDtoH_v2(
            out.as_mut_ptr().cast(),
            args.out as u64,
            size_of_val(&out[..]),
        ));
    }
    out
}

fn main() {
    let mut context = null_mut();
    // SAFETY: the driver writes only that handle.
    unsafe {
        driver(cuInit(0));
        driver(cuDevicePrimaryCtxRetain(&mut context, 0));
        driver(cuCtxSetCurrent(context));
    }
    let (q, k, v) = (
        bf16_rows(1, 0.7),
        bf16_rows(TOKENS, 0.71),
        bf16_rows(TOKENS, 0.71),
    );
    let (out, wanted) = (attend(&q, &k, &v), expected(&q, &k, &v));
    let difference: f64 = out
        .iter()
        .zip(&wanted)
        .map(|(a, b)| (value(a) - b).powi(2))
        .sum();
    let error = (difference / wanted.iter().map(|b| b * b).sum::<f64>()).sqrt();
    assert!(error <= 5e-3, "the result is wrong, by {error:.1e}");
    println!("correct: error {error:.1e} against fp64");
}
