//! Parses a row of the table, and matches it against a network.

use super::Meaning;
use super::readings::{Operand, READINGS, Reading};
use super::table::PATTERNS;
use crate::onnx::network::Layer;

/// Enough for a constant that was rounded to fp16, or typed with four digits.
const TOLERANCE: f32 = 3e-4;

pub(super) enum Term {
    Any,
    Number(f32),
    Named(&'static str, Box<Term>),
    Operation(&'static Reading, Vec<Term>),
    OneOf(Vec<Term>),
}

/// What each name stands for in one match.
pub(super) type Names = Vec<(&'static str, Operand)>;

impl Term {
    /// # Panics
    /// If the row is malformed. The rows are constants, and every lowering parses all of them.
    pub fn parse(row: &'static str) -> Self {
        let mut rest = row;
        let term = Self::take(&mut rest);
        assert!(rest.is_empty(), "{row} has {rest} left over");
        term
    }

    fn take(text: &mut &'static str) -> Self {
        let (word, rest) = text.split_at(text.find([':', '(', ',', ')']).unwrap_or(text.len()));
        *text = rest;
        let mut skip = |mark| text.strip_prefix(mark).map(|rest| *text = rest).is_some();
        if skip(":") {
            Self::Named(word, Box::new(Self::take(text)))
        } else if skip("(") {
            let reading = READINGS.iter().find(|reading| reading.name == word);
            let mut operands = vec![Self::take(text)];
            while let Some(rest) = text.strip_prefix(", ") {
                *text = rest;
                operands.push(Self::take(text));
            }
            *text = text.strip_prefix(')').unwrap_or_else(|| panic!("{word} is not closed"));
            Self::Operation(reading.unwrap_or_else(|| panic!("{word} is not a reading")), operands)
        } else if let Some(part) = word.strip_prefix('$') {
            let rows = PATTERNS.iter().filter(|(meaning, _)| matches!(meaning, Meaning::Part(name) if *name == part));
            let terms: Vec<_> = rows.map(|(_, row)| Self::parse(row)).collect();
            assert!(!terms.is_empty(), "{part} is not a part");
            Self::OneOf(terms)
        } else {
            word.parse().map_or_else(|_| Self::Named(word, Box::new(Self::Any)), Self::Number)
        }
    }

    /// Every way in which it matches `operand` and agrees with `names`.
    pub fn matches(&self, layers: &[Layer], operand: Operand, mut names: Names) -> Vec<Names> {
        match (self, operand) {
            (Self::Any, _) => vec![names],
            (Self::Number(wanted), Operand::Number(found)) if (found - wanted).abs() <= TOLERANCE * wanted.abs() => {
                vec![names]
            }
            (Self::Named(name, term), _) => {
                match names.iter().find(|(known, _)| known == name) {
                    Some(&(_, known)) if known != operand => return Vec::new(),
                    Some(_) => {}
                    None => names.push((name, operand)),
                }
                term.matches(layers, operand, names)
            }
            (Self::OneOf(terms), _) => {
                terms.iter().flat_map(|term| term.matches(layers, operand, names.clone())).collect()
            }
            (Self::Operation(reading, terms), Operand::Layer(layer)) => {
                let Some(mut operands) = (reading.operands)(&layers[layer]) else { return Vec::new() };
                assert_eq!(terms.len(), operands.len(), "the operands of {}", reading.name);
                let mut found = Vec::new();
                for _ in 0..=usize::from(reading.commutes) {
                    found.extend(terms.iter().zip(&operands).fold(vec![names.clone()], |ways, (term, &operand)| {
                        ways.into_iter().flat_map(|names| term.matches(layers, operand, names)).collect()
                    }));
                    operands.reverse();
                }
                found
            }
            _ => Vec::new(),
        }
    }
}
