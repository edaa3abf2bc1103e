//! Holds back the bytes of a character until it is whole.

#[derive(Default)]
pub struct Utf8Stream(Vec<u8>);

impl Utf8Stream {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.0.extend(bytes);
        let tail = self.0.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let certain = self.0.len() - if may_complete { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.0[..certain]).into_owned();
        self.0.drain(..certain);
        text
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_of_any_bytes_decodes_as_the_whole_does() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let bytes: Vec<u8> = "aé世🌍".repeat(3).bytes().filter(|_| rng.u8(..8) > 0).collect();
            let mut stream = Utf8Stream::default();
            let text: String = bytes.chunks(rng.usize(1..5)).map(|chunk| stream.push(chunk)).collect();
            assert_eq!(text + &stream.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
