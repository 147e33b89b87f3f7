//! Reads what the kernels declare for the host, and writes it as Rust. `kernels/README.md` has the forms that it takes.
//!
//! It also writes assertions for nvcc that each struct is laid out as its Rust is, so a misreading fails the build.

use std::fmt::Write;

use crate::Result;

const MARK: &str = "HOST_VISIBLE ";
const KERNEL: &str = "extern \"C\" __global__";
/// Each C type, with its Rust and its size.
const NUMBERS: [(&str, &str, usize); 7] = [
    ("int", "i32", 4),
    ("unsigned", "u32", 4),
    ("uint32_t", "u32", 4),
    ("int64_t", "i64", 8),
    ("uint64_t", "u64", 8),
    ("float", "f32", 4),
    ("double", "f64", 8),
];

#[derive(Default)]
pub struct Interface {
    items: String,
    /// Each constant's namespace, and its Rust.
    constants: Vec<(String, String)>,
    /// Each kernel's name, and the struct that it takes.
    kernels: Vec<(String, String)>,
}

impl Interface {
    /// Adds one file's declarations, and returns their assertions.
    pub fn read(&mut self, source: &str) -> Result<String> {
        let lines: Vec<_> = source.lines().map(|line| line.split("//").next().unwrap_or(line).trim_end()).collect();
        let (mut namespace, mut assertions) = ("", String::new());
        for (index, (line, commented)) in lines.iter().zip(source.lines()).enumerate() {
            let from_here = &lines[index..];
            let through =
                |end: char| from_here[..=from_here.iter().position(|line| line.ends_with(end)).unwrap_or(0)].join(" ");
            let outcome = if let Some(opened) = line.strip_prefix("namespace ") {
                namespace = opened.trim_end_matches(" {");
                Ok(())
            } else if commented.starts_with("}  // namespace") {
                namespace = "";
                Ok(())
            } else if line.starts_with(KERNEL) {
                self.add_kernel(&through('{'))
            } else if let Some(name) = line.strip_prefix("#define ").and_then(|rest| rest.split_once("_VARIANT(")) {
                self.add_variants(name.0, from_here)
            } else {
                match line.strip_prefix(MARK).and_then(|marked| marked.split(' ').next()) {
                    None => Ok(()),
                    Some("struct") => self.add_struct(namespace, from_here).map(|text| assertions += &text),
                    Some("enum") => self.add_enum(namespace, &through(';')),
                    Some(_) => self.add_constants(namespace, &through(';')),
                }
            };
            outcome.map_err(|cause| format!("line {}: {cause}", index + 1))?;
        }
        Ok(assertions)
    }

    pub fn rust(&self) -> Result<String> {
        let mut rust = self.items.clone();
        let (mut constants, mut kernels) = (self.constants.clone(), self.kernels.clone());
        constants.sort();
        for group in constants.chunk_by(|a, b| a.0 == b.0) {
            let text: String = group.iter().map(|(_, text)| text.as_str()).collect();
            match group[0].0.as_str() {
                "" => rust += &text,
                namespace => writeln!(rust, "pub mod {namespace} {{\nuse super::*;\n{text}}}")?,
            }
        }
        let names = |kernels: &[(String, String)]| kernels.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
        writeln!(rust, "pub const KERNELS: &[&str] = &{:?};", names(&kernels))?;
        kernels.sort_by(|a, b| a.1.cmp(&b.1));
        for group in kernels.chunk_by(|a, b| a.1 == b.1) {
            let (arguments, names) = (&group[0].1, names(group));
            writeln!(rust, "impl Arguments for {arguments} {{ const TAKEN_BY: &[&str] = &{names:?}; }}")?;
        }
        Ok(rust)
    }

    fn add_struct(&mut self, namespace: &str, lines: &[&str]) -> Result<String> {
        let name = words(lines[0]).last().ok_or("a struct has no name")?;
        let whole = if namespace.is_empty() { name.into() } else { format!("{namespace}::{name}") };
        let (mut fields, mut assertions, mut end) = (String::new(), String::new(), "0".to_owned());
        let is_data = |line: &&&str| **line != "};" && !line.contains(['(', '<']);
        let members = lines[1..].iter().take_while(is_data);
        for member in members.map(|line| line.replace("const ", "")).filter(|line| !line.is_empty()) {
            let member = member.trim().trim_end_matches(';');
            let (kind, declarators) = member.split_at(member.find([' ', '*']).ok_or("a member has no name")?);
            for declarator in declarators.split(',') {
                let number = NUMBERS.iter().find(|number| number.0 == kind);
                let (rust, size) = match number {
                    _ if declarator.contains('*') => ("Address", "8".into()),
                    Some((_, rust, size)) => (*rust, size.to_string()),
                    None => (kind.rsplit("::").next().unwrap_or(kind), format!("sizeof({kind})")),
                };
                let (field, rust, size) = match words(declarator).collect::<Vec<_>>()[..] {
                    [field] => (field, rust.to_owned(), size),
                    [field, len] => (field, format!("[{rust}; {len}]"), format!("{len} * {size}")),
                    _ => return Err(format!("cannot read `{declarator}`").into()),
                };
                write!(fields, "pub {field}: {rust}, ")?;
                writeln!(
                    assertions,
                    "static_assert(offsetof({whole}, {field}) == {end} && sizeof({whole}::{field}) == {size});"
                )?;
                end = format!("offsetof({whole}, {field}) + {size}");
            }
        }
        writeln!(assertions, "static_assert(sizeof({whole}) - ({end}) < alignof({whole}));")?;
        // Deriving `Pod` is what refuses padding on this side.
        writeln!(self.items, "#[repr(C)] #[derive(Clone, Copy, Pod, Zeroable)] pub struct {name} {{ {fields}}}")?;
        Ok(assertions)
    }

    /// An `enum class` becomes a type, and a plain enum its constants.
    fn add_enum(&mut self, namespace: &str, text: &str) -> Result<()> {
        let (head, body) = text.trim_end_matches("};").split_once('{').ok_or("an enum has no body")?;
        let (mut base, mut after, mut values) = ("0", 0, Vec::new());
        for entry in body.split(',').map(str::trim) {
            let (name, given) = entry.split_once(" = ").map_or((entry, None), |(name, value)| (name, Some(value)));
            (base, after) = given.map_or((base, after), |value| (value, 0));
            values.push((name, format!("{base} + {after}")));
            after += 1;
        }
        if let [_, "enum", "class", class, "int"] = words(head).collect::<Vec<_>>()[..] {
            writeln!(
                self.items,
                "#[repr(transparent)] #[derive(Clone, Copy, Pod, Zeroable)] pub struct {class}(i32);"
            )?;
            for (name, value) in values {
                writeln!(self.items, "impl {class} {{ pub const {name}: Self = Self({value}); }}")?;
            }
        } else {
            values.iter().for_each(|(name, value)| self.add_constant(namespace, name, "usize", value));
        }
        Ok(())
    }

    fn add_constants(&mut self, namespace: &str, text: &str) -> Result<()> {
        let (kind, definitions) = match text.trim_end_matches(';').splitn(4, ' ').collect::<Vec<_>>()[1..] {
            ["constexpr", "int", definitions] => ("usize", definitions),
            ["constexpr", "float", definitions] => ("f32", definitions),
            _ => return Err("only a struct, an enum, or a constexpr int or float can be visible to the host".into()),
        };
        for definition in definitions.split(',') {
            let (name, value) = definition.split_once('=').ok_or("a constant has no value")?;
            self.add_constant(namespace, name.trim(), kind, value.trim_end_matches('f'));
        }
        Ok(())
    }

    fn add_constant(&mut self, namespace: &str, name: &str, kind: &str, value: &str) {
        self.constants.push((namespace.into(), format!("pub const {name}: {kind} = {value};\n")));
    }

    fn add_kernel(&mut self, signature: &str) -> Result<()> {
        let (before, parameter) = signature.rsplit_once('(').ok_or("a kernel has no parameter")?;
        let name = words(before).last().ok_or("a kernel has no name")?;
        self.kernels.push((name.into(), arguments_in(parameter)?.into()));
        Ok(())
    }

    /// `lines` start with the macro `FAMILY_VARIANT`. Its parameters become a struct, and its uses a table of those.
    fn add_variants(&mut self, family: &str, lines: &[&str]) -> Result<()> {
        let cells = |line: &str| words(line.split(['(', ')']).nth(1).unwrap_or("")).map(String::from).collect();
        let columns: Vec<String> = cells(lines[0]);
        let body = lines[..=lines.iter().position(|line| !line.ends_with('\\')).unwrap_or(0)].concat();
        let (opening, mut rows) = (format!("{family}_VARIANT("), String::new());
        let kind: String = family.split('_').map(|word| word[..1].to_owned() + &word[1..].to_lowercase()).collect();
        for row in lines.iter().filter(|line| line.starts_with(&opening)).map(|line| cells(line)) {
            let numbers: String =
                columns.iter().zip(&row).skip(1).map(|(key, value)| format!(", {key}: {value}")).collect();
            writeln!(rows, "{kind}Variant {{ name: {:?}{numbers} }},", row[0])?;
            self.kernels.push((row[0].clone(), arguments_in(&body)?.into()));
        }
        let fields: String = columns[1..].iter().map(|key| format!(", pub {key}: usize")).collect();
        writeln!(self.items, "pub struct {kind}Variant {{ pub name: &'static str{fields} }}")?;
        Ok(writeln!(self.items, "pub const {family}_VARIANTS: &[{kind}Variant] = &[\n{rows}];")?)
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn arguments_in(text: &str) -> Result<&str> {
    Ok(words(text).find(|word| word.ends_with("Args")).ok_or("a kernel takes one struct, whose name ends in Args")?)
}
