//! What is asked of a device, and how its answers are told to be right. This runs in the child.

use std::time::{Duration, Instant};

use gpukit_model::text::abridged;

use crate::child::{Answer, Stop};
use crate::cuda::{Attribute, Buffer, Device, Kernel, Result, THREADS, WORD};

const ROUNDS: u64 = 512;
/// The kernels keep only so many bits of a multiprocessor's number.
const MARKS: usize = 1024;
const RAN: u64 = 1;
const WRONG: u64 = 2;
/// With [`THREADS`], this fills any multiprocessor, so a launch reaches them all.
const BLOCKS_EACH: u32 = 8;
/// Launches are queued until a wait for them lasts this long, so that the device never idles.
const BATCH: Duration = Duration::from_millis(50);
/// In words. One allocation of all the memory may not find its room in one piece.
const CHUNK: usize = (1 << 30) / WORD;
/// Long enough for a copy's start not to count.
const COPY: usize = (64 << 20) / WORD;
const COPIES: usize = 4;
/// It is odd, so no two words get the same value, and a word that answers to two addresses shows.
const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;

/// Word `i` is `(i * factor) ^ flip`.
#[derive(Clone, Copy)]
struct Pattern {
    factor: u64,
    flip: u64,
}

const fn pattern(factor: u64, byte: u8) -> Pattern {
    Pattern {
        factor,
        flip: u64::from_ne_bytes([byte; WORD]),
    }
}

const PATTERNS: [Pattern; 6] = [
    pattern(0, 0x00),
    pattern(0, 0xAA),
    pattern(0, 0x55),
    pattern(0, 0xFF),
    pattern(SPREAD, 0x00),
    pattern(SPREAD, 0xFF),
];

impl Pattern {
    fn words(self) -> impl Iterator<Item = u64> {
        (0_u64..).map(move |index| index.wrapping_mul(self.factor) ^ self.flip)
    }
}

/// A device with its kernels.
pub(crate) struct Bench {
    device: Device,
    multiprocessors: u32,
    churn: Kernel,
    fill: Kernel,
    compare: Kernel,
    multiply: Option<Kernel>,
}

/// What the kernel of that name must compute. Each step rounds as IEEE 754 says, there as here.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the kernel too takes the lower half"
)]
fn churn(thread: u32) -> u32 {
    let (mut x, mut single, mut double) = (thread, 1_f32, 1_f64);
    for _ in 0..ROUNDS {
        x = x.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        x ^= x >> 15;
        single = single.mul_add(0.75, x as f32);
        double = double.mul_add(0.75, x.into());
        x = x.wrapping_add(single.to_bits()) ^ double.to_bits() as u32;
    }
    x
}

impl Bench {
    pub(crate) fn new(device: Device) -> Result<Self> {
        let [churn, fill, compare] =
            device.kernels(include_str!("kernels.ptx"), [c"churn", c"fill", c"compare"])?;
        let has_tensors = (
            device.attribute(Attribute::Major)?,
            device.attribute(Attribute::Minor)?,
        ) >= (7, 5);
        let multiply =
            has_tensors.then(|| device.kernels(include_str!("tensor.ptx"), [c"multiply"]));
        Ok(Self {
            device,
            multiprocessors: device.attribute(Attribute::Multiprocessors)?,
            churn,
            fill,
            compare,
            multiply: multiply.transpose()?.map(|[kernel]| kernel),
        })
    }

    fn blocks(&self) -> u32 {
        self.multiprocessors * BLOCKS_EACH
    }

    /// Runs at least once, and until `period` has passed.
    pub(crate) fn compute(&self, period: Duration) -> Result<Answer> {
        let answers = Vec::from_iter((0..THREADS).map(|thread| u64::from(churn(thread))));
        let (device, mut found) = (self.device, [0; MARKS]);
        let (answers, marks) = (device.buffer_of(&answers)?, device.buffer_of(&found)?);
        let (start, mut launches) = (Instant::now(), 1);
        loop {
            let began = Instant::now();
            for _ in 0..launches {
                device.launch(
                    self.churn,
                    self.blocks(),
                    [answers.address, marks.address, ROUNDS],
                )?;
                self.multiply.map_or(Ok(()), |it| {
                    device.launch(it, self.blocks(), [marks.address, ROUNDS])
                })?;
            }
            device.wait()?;
            launches <<= u32::from(began.elapsed() < BATCH);
            if start.elapsed() >= period {
                break;
            }
        }
        marks.read(&mut found)?;
        let marked = |bit| Vec::from_iter((0..MARKS).filter(|number| found[*number] & bit != 0));
        let (ran, wrong, all) = (marked(RAN).len(), marked(WRONG), self.multiprocessors);
        if !wrong.is_empty() {
            let numbers = abridged(wrong.iter().map(ToString::to_string), 8);
            Err(Stop::Wrong(format!(
                "it has computed wrong results on multiprocessor {numbers}"
            )))
        } else if ran < all as usize {
            Err(Stop::Failed(format!(
                "only {ran} of its {all} multiprocessors have run the kernels"
            )))
        } else {
            Ok(Answer::of(format!("right on all {all} multiprocessors")))
        }
    }

    /// The buffers count as one row of words.
    fn fill(&self, buffers: &[Buffer], Pattern { factor, flip }: Pattern) -> Result<()> {
        for (buffer, first) in with_offsets(buffers) {
            self.device.launch(
                self.fill,
                self.blocks(),
                [buffer.address, buffer.words as u64, first, factor, flip],
            )?;
        }
        self.device.wait()
    }

    /// `what` says where the words come from.
    fn compare(
        &self,
        buffers: &[Buffer],
        Pattern { factor, flip }: Pattern,
        what: &str,
    ) -> Result<()> {
        let (tally, mut wrong) = (self.device.buffer_of(&[0])?, [0]);
        for (buffer, first) in with_offsets(buffers) {
            self.device.launch(
                self.compare,
                self.blocks(),
                [
                    buffer.address,
                    buffer.words as u64,
                    first,
                    factor,
                    flip,
                    tally.address,
                ],
            )?;
        }
        self.device.wait()?;
        tally.read(&mut wrong)?;
        none_wrong(wrong[0], what)
    }

    /// All is written before any is read, so that what is read comes from the memory and not a cache.
    pub(crate) fn memory(&self) -> Result<Answer> {
        let free = self.device.free_words()?;
        // The host's processes would be killed for what the test took.
        let tenths = if self.device.attribute(Attribute::IsIntegrated)? == 0 {
            9
        } else {
            1
        };
        let (mut left, mut buffers) = (free / 10 * tenths, Vec::new());
        while left > 0
            && let Some(buffer) = self.device.try_buffer(left.min(CHUNK))?
        {
            left -= buffer.words;
            buffers.push(buffer);
        }
        let words: usize = buffers.iter().map(|buffer| buffer.words).sum();
        if words <= left {
            return Err(Stop::Failed(
                "less than half of the memory to test could be allocated".into(),
            ));
        }
        for pattern in PATTERNS {
            self.fill(&buffers, pattern)?;
            self.compare(&buffers, pattern, "its memory")?;
        }
        let [tested, free] = [words, free].map(|words| (words * WORD) >> 20);
        Ok(Answer::of(format!(
            "{} patterns over {tested} of {free} free MiB",
            PATTERNS.len()
        )))
    }

    fn copy_buffer(&self) -> Result<Buffer> {
        self.device.buffer(COPY.min(self.device.free_words()? / 4))
    }

    /// In GB/s, of the fastest of several copies. The first also wakes the link.
    fn rate(&self, words: usize, mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
        let mut seconds = f64::INFINITY;
        for _ in 0..COPIES {
            seconds = seconds.min(self.device.time(&mut copy)?);
        }
        Ok((words * WORD) as f64 / seconds.max(1e-9) / 1e9)
    }

    pub(crate) fn host_copies(&self) -> Result<Answer> {
        let (there, back) = (pattern(SPREAD, 0x0F), pattern(SPREAD, 0xF0));
        let buffers = [self.copy_buffer()?];
        let ([buffer], words) = (&buffers, buffers[0].words);
        let host = self.device.pinned(words)?;
        host.iter_mut()
            .zip(there.words())
            .for_each(|(word, value)| *word = value);
        let to_device = self.rate(words, || buffer.write(host))?;
        self.compare(&buffers, there, "a copy from the host")?;
        self.fill(&buffers, back)?;
        let to_host = self.rate(words, || buffer.read(host))?;
        let wrong = host
            .iter()
            .zip(back.words())
            .filter(|(word, value)| *word != value);
        none_wrong(wrong.count() as u64, "a copy to the host")?;
        Ok(Answer {
            detail: format!("{to_device:.1} GB/s from the host, and {to_host:.1} to it"),
            gigabytes_per_second: Some(to_device.min(to_host)),
        })
    }

    /// The answer has no rate if the two cannot reach each other.
    pub(crate) fn peer_copies(&self, other: &Self) -> Result<Answer> {
        if !self.device.reach(other.device)? {
            return Ok(Answer::of("no direct access".into()));
        }
        let source = [self.copy_buffer()?];
        let target = [other.device.buffer(source[0].words)?];
        self.fill(&source, pattern(SPREAD, 0x3C))?;
        other.fill(&target, pattern(0, 0))?;
        let rate = self.rate(source[0].words, || source[0].send(&target[0]))?;
        other.compare(&target, pattern(SPREAD, 0x3C), "a copy between them")?;
        Ok(Answer {
            detail: format!("{rate:.1} GB/s"),
            gigabytes_per_second: Some(rate),
        })
    }
}

fn with_offsets(buffers: &[Buffer]) -> impl Iterator<Item = (&Buffer, u64)> {
    buffers.iter().scan(0, |next, buffer| {
        Some((buffer, std::mem::replace(next, *next + buffer.words as u64)))
    })
}

fn none_wrong(count: u64, what: &str) -> Result<()> {
    match count {
        0 => Ok(()),
        1 => Err(Stop::Wrong(format!("{what} has a wrong word"))),
        _ => Err(Stop::Wrong(format!("{what} has {count} wrong words"))),
    }
}
