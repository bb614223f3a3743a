//! What a device chose when it opened, and why.

use super::Device;
use crate::Decision;
use crate::sync::lock;

impl Device {
    /// The settings in force and their reasons, for a log or a bug report. The wording may change.
    pub fn decisions(&self) -> Vec<Decision> {
        let context = &*self.context;
        let mut decisions = vec![Decision::new("device", self, context.reason)];
        decisions.extend(lock(&context.memory).decisions());
        decisions.extend(context.offload.iter().map(|offload| offload.decision.clone()));
        decisions.push(context.gpu.decision());
        decisions.extend(context.transfers.decisions.iter().cloned());
        decisions.push(context.convolutions.decision());
        decisions.push(context.products.decision());
        decisions.push(context.products.fp8_rows.decision(&context.chip));
        decisions.push(context.kernels.decision());
        decisions
    }
}
