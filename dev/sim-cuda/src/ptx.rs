//! Runs PTX, one thread after another. It knows the instructions that gpukit's kernels use, and
//! refuses a module that has another.

use std::collections::BTreeMap;

/// What a kernel can reach. `None` is for a bad address.
pub(crate) trait Memory {
    fn load(&mut self, address: u64) -> Option<u64>;
    fn store(&mut self, address: u64, word: u64) -> Option<()>;
}

const SPECIAL: [&str; 5] = ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%smid"];

#[derive(Clone, Copy)]
enum Action {
    Compute(fn(u64, u64, u64) -> u64),
    Load,
    Store,
    Reduce(fn(u64, u64) -> u64),
    /// Right only if all lanes have the same halves in A, and the same in B.
    Multiply,
    Branch,
    Return,
}

struct Instruction {
    action: Action,
    guard: Option<usize>,
    /// The bits that its result has.
    mask: u64,
    can_err: bool,
    operands: Vec<usize>,
}

/// Registers, parameters, labels and constants are all slots.
pub(crate) struct Kernel {
    pub(crate) parameters: usize,
    slots: Vec<u64>,
    code: Vec<Instruction>,
}

fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

/// Of a normal number in the lower half of a register.
fn half(bits: u64) -> f32 {
    single((bits & 0x8000) << 16 | ((bits & 0x7FFF) + (112 << 10)) << 13)
}

fn action(name: &str) -> Option<Action> {
    let (stem, kind) = name.rsplit_once('.').unwrap_or((name, ""));
    Some(Action::Compute(match (stem, kind) {
        ("mov" | "ld.param" | "cvta.to.global" | "cvt.u32" | "cvt.u64", _) => |a, _, _| a,
        ("add", "u32" | "u64") => |a, b, _| a.wrapping_add(b),
        ("sub", "u32" | "u64") => |a, b, _| a.wrapping_sub(b),
        ("mul.lo" | "mul.wide", "u32" | "u64") => |a, b, _| a.wrapping_mul(b),
        ("mad.lo" | "mad.wide", "u32" | "u64") => |a, b, c| a.wrapping_mul(b).wrapping_add(c),
        ("shr", "u32") => |a, b, _| a >> b,
        ("and", _) => |a, b, _| a & b,
        ("xor", _) => |a, b, _| a ^ b,
        ("selp", _) => |a, b, c| if c != 0 { a } else { b },
        ("setp.eq", "f32") => |a, b, _| (single(a) == single(b)).into(),
        ("setp.eq", "u32" | "u64") => |a, b, _| (a == b).into(),
        ("setp.ne", "u32" | "u64") => |a, b, _| (a != b).into(),
        ("setp.ge", "u32" | "u64") => |a, b, _| (a >= b).into(),
        ("cvt.rn.f32", "u32") => |a, _, _| (a as f32).to_bits().into(),
        ("cvt.rn.f64", "u32") => |a, _, _| (a as f64).to_bits(),
        ("fma.rn", "f32") => |a, b, c| single(a).mul_add(single(b), single(c)).to_bits().into(),
        ("fma.rn", "f64") => |a, b, c| {
            f64::from_bits(a)
                .mul_add(f64::from_bits(b), f64::from_bits(c))
                .to_bits()
        },
        ("ld.global", "u64") => return Some(Action::Load),
        ("st.global", "u64") => return Some(Action::Store),
        ("red.global.or", "b64") => return Some(Action::Reduce(|a, b| a | b)),
        ("red.global.add", "u64") => return Some(Action::Reduce(u64::wrapping_add)),
        ("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16", "f32") => return Some(Action::Multiply),
        ("bra", "") => return Some(Action::Branch),
        ("ret", "") => return Some(Action::Return),
        _ => return None,
    }))
}

/// By name. `None` if the text has what this module does not know.
pub(crate) fn parse(text: &str) -> Option<BTreeMap<String, Kernel>> {
    let lines = text.lines().filter_map(|line| line.split("//").next());
    let text = Vec::from_iter(lines).join("\n");
    let entry = |text: &str| {
        let (name, rest) = text.split_once('(')?;
        let (parameters, body) = rest.split_once(')')?;
        let parameters = parameters
            .split(',')
            .filter_map(|it| it.split_whitespace().last());
        let body = body.split_once('{')?.1.rsplit_once('}')?.0;
        Some((
            name.trim().to_owned(),
            Kernel::parse(parameters.collect(), body)?,
        ))
    };
    text.split(".visible .entry").skip(1).map(entry).collect()
}

impl Kernel {
    fn parse(parameters: Vec<&str>, body: &str) -> Option<Self> {
        let mut kernel = Self {
            parameters: parameters.len(),
            slots: Vec::new(),
            code: Vec::new(),
        };
        let (mut names, mut labels) = ([&SPECIAL[..], &parameters].concat(), BTreeMap::new());
        for statement in body.split(';') {
            let words = statement.split(|c: char| c.is_whitespace() || ",[]{}".contains(c));
            let mut words = words.filter(|word| !word.is_empty()).peekable();
            if let Some(label) = words.next_if(|word| word.ends_with(':')) {
                labels.insert(label.trim_end_matches(':'), kernel.code.len() as u64);
            }
            let guard = words
                .next_if(|word| word.starts_with('@'))
                .map(|word| &word[1..]);
            let Some(name) = words.next().filter(|name| *name != ".reg") else {
                continue;
            };
            let mut slot = |word| {
                names
                    .iter()
                    .position(|name| *name == word)
                    .unwrap_or_else(|| {
                        names.push(word);
                        names.len() - 1
                    })
            };
            let result = name
                .split('.')
                .find(|part| part.ends_with("32") || part.ends_with("64"));
            let is_narrow =
                result.is_some_and(|kind| kind.ends_with("32")) && !name.contains("wide");
            kernel.code.push(Instruction {
                action: action(name)?,
                guard: guard.map(&mut slot),
                mask: if is_narrow { u32::MAX.into() } else { u64::MAX },
                can_err: name == "fma.rn.f32",
                operands: words.map(slot).collect(),
            });
        }
        let value = |name: &&str| match name.split_at_checked(2) {
            Some(("0x" | "0f" | "0d", digits)) => u64::from_str_radix(digits, 16).ok(),
            // A register that is read before it is written must not seem to work.
            _ if name.starts_with('%') || parameters.contains(name) => Some(0xDEAD),
            _ => name.parse().ok().or(labels.get(name).copied()),
        };
        kernel.slots = names.iter().map(value).collect::<Option<_>>()?;
        Some(kernel)
    }

    /// `place` has the values of [`SPECIAL`]. With `errs`, its first `fma` of singles is wrong in its last
    /// bit. `None` if it uses a bad address.
    pub(crate) fn run(
        &self,
        place: [u64; 5],
        parameters: &[u64],
        mut errs: bool,
        memory: &mut impl Memory,
    ) -> Option<()> {
        let (mut slots, mut next) = (self.slots.clone(), 0);
        slots
            .iter_mut()
            .zip(place.iter().chain(parameters))
            .for_each(|(slot, value)| *slot = *value);
        loop {
            let Instruction {
                action,
                guard,
                mask,
                can_err,
                operands,
            } = self.code.get(next)?;
            next += 1;
            if guard.is_some_and(|guard| slots[guard] == 0) {
                continue;
            }
            let value = |place: usize| operands.get(place).map_or(0, |slot| slots[*slot]);
            match *action {
                Action::Compute(function) => {
                    let error = u64::from(*can_err && std::mem::take(&mut errs));
                    slots[operands[0]] = (function(value(1), value(2), value(3)) & mask) ^ error;
                }
                Action::Load => slots[operands[0]] = memory.load(value(1))?,
                Action::Store => memory.store(value(0), value(1))?,
                Action::Reduce(function) => {
                    let old = memory.load(value(0))?;
                    memory.store(value(0), function(old, value(1)))?;
                }
                Action::Multiply => {
                    let sums = [7, 8, 9, 10]
                        .map(|c| single(value(c)) + 8.0 * half(value(4)) * half(value(6)));
                    for (slot, sum) in operands.iter().zip(sums) {
                        slots[*slot] = sum.to_bits().into();
                    }
                }
                Action::Branch => next = value(0) as usize,
                Action::Return => return Some(()),
            }
        }
    }
}
