//! `reid-engine search`

mod page;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reid_engine::{Gallery, Match};

use self::page::Page;
use crate::html::MOST_PICTURES;
use crate::inputs::walk_all;
use crate::output::{Origin, Record};
use crate::overwrite::Overwrite;
use crate::pipeline::{self, Embedded};
use crate::settings::{DomainChoice, Forget, Settings};
use crate::terminal::{Printout, note, printable};
use crate::{Outcome, html};

/// The gallery is read once for this many queries.
const QUERIES_PER_SEARCH: usize = 96;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .safetensors that `embed` wrote with the same model
    gallery: PathBuf,
    /// Images, and folders of them
    #[arg(required = true, value_name = "QUERY")]
    queries: Vec<PathBuf>,
    /// How many matches to print for each query
    #[arg(long, value_name = "K", default_value = "10")]
    top: std::num::NonZeroUsize,
    #[command(flatten)]
    domain: DomainChoice,
    /// Also write one self-contained page that shows each query beside its matches
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Draw matches even from files that are newer than the gallery, as copies can be
    #[arg(long, requires = "html")]
    draw_newer: bool,
    #[command(flatten)]
    overwrite: Overwrite,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    forget: Forget,
    #[command(flatten)]
    settings: Settings,
}

impl Arguments {
    fn start_page<'a>(&self, path: &Path, gallery: &Gallery) -> Result<Page<'a>> {
        let matches = self.top.get().min(gallery.len());
        let most_queries = MOST_PICTURES / (matches + 1);
        let queries: Vec<_> = walk_all(&self.queries).take(most_queries + 1).map(|query| query.path).collect();
        ensure!(
            queries.len() <= most_queries,
            "{}: a page holds at most {MOST_PICTURES} pictures, which is {most_queries} queries with {matches} matches \
             each; give fewer queries or a lower --top, or leave out --html",
            path.display()
        );
        let named = [Some(self.gallery.as_path()), self.settings.source.path(), self.forget.path()];
        let inputs = named.into_iter().flatten().chain(queries.iter().map(PathBuf::as_path));
        self.overwrite.check(path, inputs, html::recognise)?;
        Page::create(path, gallery.embedded_before().filter(|_| !self.draw_newer))
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let model = arguments.domain.apply(&arguments.settings.load_model()?)?;
    let policy = arguments.forget.load(&model)?;
    let mut gallery = Gallery::load(&arguments.gallery, &model)?;
    let mut page = arguments.html.as_deref().map(|path| arguments.start_page(path, &gallery)).transpose()?;
    let mut printout = Printout::beside(arguments.html.as_deref());
    let mut engine = arguments.settings.start(&model, policy.as_ref())?;
    policy.iter().try_for_each(|policy| gallery.hide(policy))?;
    if let Err(cause) = gallery.set_device(engine.device()) {
        note(format!("ranking on the CPU, because {cause}"));
    }

    let (gallery, mut waiting) = (&gallery, Vec::new());
    let mut answer = |queries: &mut Vec<(String, Embedded)>| {
        let rows: Vec<_> = queries.iter().filter_map(|(_, embedded)| embedded.row()).collect();
        let mut found = gallery.search_many(&rows.concat(), arguments.top.get())?.into_iter();
        for (source, embedded) in std::mem::take(queries) {
            let matches = embedded.row().and_then(|_| found.next());
            printout.print(|| print(&source, &embedded, matches.as_deref(), arguments.json))?;
            if let Some(page) = &mut page {
                page.add(&source, &embedded, matches);
            }
        }
        anyhow::Ok(())
    };
    let tally = pipeline::embed_all(&mut engine, &arguments.queries, arguments.domain.name(), |source, embedded| {
        waiting.push((source.into(), embedded));
        if waiting.len() == QUERIES_PER_SEARCH { answer(&mut waiting) } else { Ok(()) }
    });
    answer(&mut waiting)?;
    let failed = tally?.failed;
    page.map(|page| page.write(&arguments.gallery)).transpose()?;
    printout.finish()?;
    Ok(Outcome::with_failures(failed))
}

fn print(source: &str, embedded: &Embedded, matches: Option<&[Match]>, as_json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if as_json {
        return Record::new(Origin::whole(source), embedded, "matches", matches).write(&mut out);
    }
    if embedded.error().is_none() {
        writeln!(out, "{}{}", printable(source), if embedded.is_suppressed() { ": suppressed" } else { "" })?;
    }
    for (found, rank) in matches.into_iter().flatten().zip(1..) {
        writeln!(out, "{rank:4}  {:6.3}  {}", found.similarity, printable(found.source))?;
    }
    Ok(())
}
