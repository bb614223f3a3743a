//! Failures that a test has ordered.

#[derive(Default)]
pub(crate) struct Faults(Vec<Planned>);

struct Planned {
    name: Option<String>,
    calls_left: u64,
}

impl Faults {
    pub fn plan(&mut self, name: Option<&str>, nth: u64) {
        self.0.push(Planned { name: name.map(str::to_owned), calls_left: nth.max(1) });
    }

    pub fn cancel(&mut self) -> usize {
        std::mem::take(&mut self.0).len()
    }

    /// Counts one call, and says whether it is to fail.
    pub fn strikes(&mut self, call: &str) -> bool {
        let before = self.0.len();
        self.0.retain_mut(|planned| {
            planned.calls_left -= u64::from(planned.name.as_deref().is_none_or(|name| name == call));
            planned.calls_left > 0
        });
        self.0.len() < before
    }
}
