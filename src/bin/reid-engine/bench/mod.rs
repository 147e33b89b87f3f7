//! `reid-engine bench`.

use anyhow::Result;

use crate::Outcome;
use crate::settings::Settings;
use crate::terminal::print_fields;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let mut engine = arguments.settings.start(&arguments.settings.load_model()?, None)?;
    for (index, step) in engine.steps().to_vec().iter().enumerate() {
        print_fields(&[(&step.node, format!("{:?}", engine.time_step(index, 1)?))])?;
    }
    Ok(Outcome::Complete)
}
