//! The suite's steps for the SQS listener, with the native protocol beside it.

use anyhow::Result;

use super::{Figures, Suite};
use crate::broker::Broker;
use crate::crowd;
use crate::sqs::Sqs;

impl Suite {
    pub(super) fn sqs(&self, figures: &mut Figures) -> Result<()> {
        let (start, seconds) = (|is_signed| Sqs::start(&self.rig, is_signed), self.seconds);
        figures.add_run("sqs.send", &start(false)?.send(seconds)?);
        figures.add_run(
            "sqs.native",
            &crowd::publish(&Broker::start(&self.rig, &[])?.target, 1000, seconds)?,
        );
        figures.add_run("sqs.signed", &start(true)?.send(seconds)?);
        figures.add("sqs.single", start(false)?.work(1, seconds)?);
        figures.add("sqs.batched", start(false)?.work(10, seconds)?);
        Ok(())
    }

    pub(super) fn polls(&self, figures: &mut Figures) -> Result<()> {
        let (round, woken) = Sqs::start(&self.rig, false)?.wait()?;
        figures.add_run("sqs.waiting", &round);
        figures.add("sqs.woken", woken as f64);
        Ok(())
    }
}
