//! Holds back text that is not yet certain: half a character, or the start of a stop string.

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

pub struct StopStrings {
    stops: Vec<String>,
    held: String,
    pub reached: Option<String>,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> Self {
        Self {
            stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            held: String::new(),
            reached: None,
        }
    }

    /// The text that is surely before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        let found = self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        if let Some((at, stop)) = found.min() {
            self.reached = Some(stop.clone());
            self.held.truncate(at);
            return self.release();
        }
        let is_start = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(is_start).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    pub fn release(&mut self) -> String {
        std::mem::take(&mut self.held)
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

    #[test]
    fn a_stop_string_is_found_across_chunks_and_a_false_start_comes_out() {
        let mut stops = StopStrings::new(&["ééx".into(), String::new()]);
        assert_eq!(["aé", "é", "é", "xb"].map(|chunk| stops.push(chunk)), ["a", "", "é", ""]);
        assert_eq!(stops.reached.as_deref(), Some("ééx"));
    }
}
