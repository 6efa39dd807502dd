//! Reading one of NVML's lists of processes whole, as both the shim and the coordinator do.
//!
//! An entry is a run of 64-bit words, one of which has the pid in its low half.

/// `nvmlReturn_t`
type Code = i32;

pub const INSUFFICIENT_SIZE: Code = 7;
/// The words of an `nvmlProcessInfo_v2_t`: the pid, the bytes, and the MIG instances.
pub const V2_WORDS: usize = 3;

/// The words of an entry in a `_v3` list, from whether NVML has
/// `nvmlDeviceGetConfComputeMemSizeInfo` and `nvmlDeviceGetRunningProcessDetailList`. Early releases
/// of driver 535 have one word more, which later went to the detail list.
pub fn v3_words(has_conf_compute: bool, has_detail_list: bool) -> usize {
    V2_WORDS + usize::from(has_conf_compute && !has_detail_list)
}

/// Asks with more room until the list fits. `ask` gets a count, and room for that many entries.
pub fn whole(words: usize, ask: &dyn Fn(&mut u32, *mut u64) -> Code) -> Result<Vec<u64>, Code> {
    let mut room = 128;
    for _ in 0..4 {
        // With a word to spare in each, a driver whose entries are wider overruns nothing.
        let mut list = vec![0; room as usize * (words + 1)];
        let mut count = room;
        match ask(&mut count, list.as_mut_ptr()) {
            0 => {
                list.truncate(count.min(room) as usize * words);
                return Ok(list);
            }
            INSUFFICIENT_SIZE => room = count.clamp(room, 1 << 16) * 2,
            code => return Err(code),
        }
    }
    Err(INSUFFICIENT_SIZE)
}
