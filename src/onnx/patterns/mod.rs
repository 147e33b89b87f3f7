//! Finds the patterns of `table.rs` in a network, and builds the layers that they stand for.

mod attention;
mod gates;
mod moves;
mod norms;
mod readings;
mod table;
mod term;

use std::sync::LazyLock;

use self::readings::Operand;
use self::table::PATTERNS;
use self::term::{Names, Term};
use super::budget::Budget;
use super::call::Lowered;
use super::network::{Activation, Kind, Layer};

/// The layer that replaces a match, or none if the match is a false one. An error says why a true one cannot be run.
type Built = Lowered<Option<Layer>>;

enum Meaning {
    /// A spelling of what other rows call `$name`.
    Part(&'static str),
    /// An activation of `x`.
    Activates(Activation),
    Builds(fn(&mut Match) -> Built),
}

struct Match<'a> {
    layers: &'a mut Vec<Layer>,
    readers: &'a [usize],
    budget: &'a mut Budget,
    /// The pattern's last layer.
    root: usize,
    names: Names,
}

impl Match<'_> {
    fn named(&self, name: &str) -> Option<Operand> {
        self.names.iter().find(|(known, _)| *known == name).map(|&(_, operand)| operand)
    }

    /// For a name that each of the builder's rows has.
    fn index(&self, name: &str) -> usize {
        let Some(Operand::Layer(index)) = self.named(name) else { panic!("the row names no layer {name}") };
        index
    }

    fn layer(&self, name: &str) -> &Layer {
        &self.layers[self.index(name)]
    }

    fn optional(&self, name: &str) -> Option<&Layer> {
        self.named(name).map(|_| self.layer(name))
    }

    fn number(&self, name: &str) -> Option<f32> {
        let Operand::Number(number) = self.named(name)? else { return None };
        Some(number)
    }

    fn root(&self) -> &Layer {
        &self.layers[self.root]
    }

    /// One operation on `x`, under the root's name.
    fn of_x(&self, kind: impl Into<Kind>) -> Built {
        Ok(Some(self.root().recast(kind, &[self.index("x")])))
    }

    fn add(&mut self, layer: Layer) -> usize {
        self.layers.push(layer);
        self.layers.len() - 1
    }
}

/// The layer that should replace `root`, if a pattern ends there.
pub(super) fn rewrite(layers: &mut Vec<Layer>, readers: &[usize], root: usize, budget: &mut Budget) -> Built {
    static ROWS: LazyLock<Vec<(&Meaning, Term)>> = LazyLock::new(|| {
        let whole = PATTERNS.iter().filter(|(meaning, _)| !matches!(meaning, Meaning::Part(_)));
        whole.map(|(meaning, row)| (meaning, Term::parse(row))).collect()
    });
    for (meaning, term) in ROWS.iter() {
        for names in term.matches(layers, Operand::Layer(root), Names::new()) {
            let mut found = Match { layers, readers, budget, root, names };
            let built = match meaning {
                Meaning::Part(_) => None,
                Meaning::Activates(activation) => found.of_x(Kind::Activate(activation.clone()))?,
                Meaning::Builds(build) => build(&mut found)?,
            };
            if built.is_some() {
                return Ok(built);
            }
        }
    }
    Ok(None)
}
