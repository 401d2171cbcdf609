//! Text that keeps the bytes of its file, even those that are not UTF-8.
//!
//! Engines accept a Latin-1 letter in a comment, and an edit must write it back as it was. Each such
//! byte is held as one of the last 256 characters of Unicode, which are for private use.

/// Stands for the byte 0.
const FIRST: u32 = 0x10_ff00;

fn stand_in(byte: u8) -> Option<char> {
    char::from_u32(FIRST + u32::from(byte))
}

fn byte_of(letter: char) -> Option<u8> {
    u32::from(letter).checked_sub(FIRST)?.try_into().ok()
}

pub fn to_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match byte_of(letter) {
                // The file has one of those characters itself.
                Some(_) => text.extend(letter.to_string().bytes().filter_map(stand_in)),
                None => text.push(letter),
            }
        }
        text.extend(chunk.invalid().iter().copied().filter_map(stand_in));
    }
    text
}

pub fn from_text(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for letter in text.chars() {
        match byte_of(letter) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_bytes_come_back(noise: Vec<u8>, text in "[a-zé\u{10ff00}-\u{10ffff}]*") {
            let bytes = [&noise, text.as_bytes(), &noise].concat();
            prop_assert_eq!(from_text(&to_text(&bytes)), bytes);
        }
    }
}
