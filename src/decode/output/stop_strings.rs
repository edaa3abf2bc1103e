//! Holds back text that may be the start of a stop string.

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
    fn a_stop_string_is_found_across_chunks_and_a_false_start_comes_out() {
        let mut stops = StopStrings::new(&["ééx".into(), String::new()]);
        assert_eq!(["aé", "é", "é", "xb"].map(|chunk| stops.push(chunk)), ["a", "", "é", ""]);
        assert_eq!(stops.reached.as_deref(), Some("ééx"));
    }
}
