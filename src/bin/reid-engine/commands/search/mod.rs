//! `reid-engine search`

mod page;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reid_engine::{Archive, Device, Engine, Found, Gallery, Model, Policy, Search};

use self::page::Page;
use crate::commands::archive::{self, FilterFlags, Listed, place_and_time};
use crate::commands::settings::{DomainChoice, Forget, Settings, centred_for};
use crate::inputs::files::walk_all;
use crate::inputs::sources::BoxChoice;
use crate::outcome::Outcome;
use crate::outputs::html::{self, MOST_PICTURES};
use crate::outputs::overwrite::Overwrite;
use crate::outputs::rows::Record;
use crate::pipeline::{self, embed_sources};
use crate::record::{Embedded, Origin, Tally};
use crate::terminal::{Printout, note, printable};

/// The archive is read once for this many queries, or for fewer when each keeps a thousand rows to re-rank.
const QUERIES_PER_SEARCH: usize = 96;
const QUERIES_PER_RERANKING: usize = 24;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .safetensors that `embed` wrote with the same model, or a folder of them
    gallery: PathBuf,
    /// Images, folders of them, and sources as `search` prints them
    #[arg(required = true, value_name = "QUERY")]
    queries: Vec<PathBuf>,
    #[command(flatten)]
    area: BoxChoice,
    /// How many matches to print for each query
    #[arg(long, value_name = "K", default_value = "10")]
    top: std::num::NonZeroUsize,
    #[command(flatten)]
    filter: FilterFlags,
    /// Leave out matches that are less similar
    #[arg(long, value_name = "COSINE", allow_negative_numbers = true, value_parser = cosine)]
    min_similarity: Option<f32>,
    /// Put the best thousand in order again by their k-reciprocal neighbours
    #[arg(long)]
    rerank: bool,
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

fn cosine(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|cosine| (-1.0..=1.0).contains(cosine)).ok_or("expected a number from -1 to 1")
}

impl Arguments {
    fn search(&self) -> Search {
        let mut search = Search::top(self.top.get());
        (search.filter, search.min_similarity, search.rerank) =
            (self.filter.filter(), self.min_similarity, self.rerank);
        search
    }

    fn start_page(&self, path: &Path, archive: &Archive) -> Result<Page> {
        let matches =
            self.top.get().min(archive.files().iter().filter_map(|file| Gallery::count_rows(file).ok()).sum());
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
        Page::create(path, self.draw_newer)
    }
}

/// Answers queries a number at a time.
struct Answering<'a> {
    arguments: &'a Arguments,
    archive: Archive,
    model: Model,
    policy: Option<Policy>,
    device: Device,
    page: Option<Page>,
    printout: Printout<'a>,
    waiting: Vec<(String, Embedded)>,
    /// How many galleries failed, once they have been read.
    failed_files: Option<usize>,
    has_matches: bool,
}

impl Answering<'_> {
    fn add(&mut self, source: &str, embedded: Embedded) -> Result<()> {
        self.waiting.push((source.into(), embedded));
        let most = if self.arguments.rerank { QUERIES_PER_RERANKING } else { QUERIES_PER_SEARCH };
        if self.waiting.len() == most { self.answer() } else { Ok(()) }
    }

    fn answer(&mut self) -> Result<()> {
        let queries = std::mem::take(&mut self.waiting);
        if queries.is_empty() {
            return Ok(());
        }
        let rows = Vec::from_iter(queries.iter().filter_map(|(_, embedded)| embedded.row())).concat();
        let found =
            self.archive.search(&self.model, self.policy.as_ref(), self.device, &rows, &self.arguments.search())?;
        self.failed_files.get_or_insert_with(|| archive::report(&found.failures));
        self.has_matches |= rows.is_empty() || found.result.iter().any(|matches| !matches.is_empty());
        let mut found = found.result.into_iter();
        for (source, embedded) in queries {
            let matches = embedded.row().and_then(|_| found.next());
            self.printout.print(|| print(self.arguments, &source, &embedded, matches.as_deref()))?;
            if let Some(page) = &mut self.page {
                page.add(&source, &embedded, matches);
            }
        }
        Ok(())
    }
}

/// Returns how many queries failed.
fn embed_queries(engine: &mut Engine, domain: Option<&str>, answering: &mut Answering) -> Result<usize> {
    let Arguments { queries, area, .. } = answering.arguments;
    if !area.has_boxes(queries) {
        return Ok(
            pipeline::embed_all(engine, queries, domain, |source, embedded| answering.add(source, embedded))?.failed
        );
    }
    let (sources, mut tally) = (area.sources(queries)?, Tally::default());
    let sources = Vec::from_iter(sources.iter().map(String::as_str));
    for (source, embedded) in sources.iter().zip(embed_sources(engine, &sources, |_| domain)?) {
        tally.count(&embedded);
        embedded.error().inspect(|cause| pipeline::report_failure(source, cause));
        answering.add(source, embedded)?;
    }
    ensure!(tally.failed < tally.inputs, "no query could be embedded");
    Ok(tally.failed)
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { settings, forget, .. } = arguments;
    let model = settings.load_model()?;
    // A query is most likely from a camera like the one that is searched.
    let camera = arguments.filter.cameras.first().map(String::as_str).filter(|name| model.camera(name).is_some());
    let domain = arguments.domain.name().or(camera);
    let model = centred_for(&model, [domain])?;
    let (policy, archive) = (forget.load_for(&model, [domain])?, archive::open(&arguments.gallery)?);
    let page = arguments.html.as_deref().map(|path| arguments.start_page(path, &archive)).transpose()?;
    let mut engine = settings.start(&model, policy.as_ref())?;
    let (device, printout) = (engine.device(), Printout::beside(arguments.html.as_deref()));
    let mut answering = Answering {
        arguments,
        archive,
        model,
        policy,
        device,
        page,
        printout,
        waiting: Vec::new(),
        failed_files: None,
        has_matches: false,
    };
    let failed = embed_queries(&mut engine, domain, &mut answering);
    answering.answer()?;
    let failed = failed? + answering.failed_files.unwrap_or(0);
    if !answering.has_matches && arguments.search().filter != Default::default() {
        note("nothing matches; `gallery info` shows which cameras and times there are");
    }
    answering.page.map(|page| page.write(&arguments.gallery)).transpose()?;
    answering.printout.finish()?;
    Ok(Outcome::with_failures(failed))
}

fn print(arguments: &Arguments, source: &str, embedded: &Embedded, matches: Option<&[Found]>) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if arguments.json {
        let listed =
            matches.map(|matches| Vec::from_iter(matches.iter().map(|found| Listed::new(found, &arguments.gallery))));
        return Record::new(Origin::whole(source), embedded, "matches", listed).write(&mut out);
    }
    if embedded.error().is_none() {
        writeln!(out, "{}{}", printable(source), if embedded.is_suppressed() { ": suppressed" } else { "" })?;
    }
    for (found, rank) in matches.into_iter().flatten().zip(1..) {
        let columns = [place_and_time(found), vec![found.source.clone()]].concat().join("  ");
        writeln!(out, "{rank:4}  {:6.3}  {}", found.similarity, printable(&columns))?;
    }
    Ok(())
}
