//! Compiles `kernels/` into a fatbin for each code path, or leaves them empty when there is no nvcc.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Each code path's name and PTX, with the GPUs whose cubins are assembled from it. A Jetson runs only its own cubin,
/// and a driver older than the toolkit refuses its PTX, so both are shipped.
const CODE_PATHS: [(&str, &str, &[u32]); 3] =
    [("turing", "75", &[75]), ("ampere", "80", &[80, 86, 87, 89, 100, 110, 120]), ("hopper", "90a", &[90])];

/// Where `make setup` puts nvcc on a machine that has none.
const LOCAL_NVCC: &str = ".venv/cuda/nvidia/cu13/bin/nvcc";

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    for (name, ..) in CODE_PATHS {
        fs::write(fatbin(&out_dir, name), [])?;
    }
    let (toolkit, architectures) = match find_nvcc() {
        Some(nvcc) => {
            let architectures = architectures(&nvcc)?;
            compile(&nvcc, &architectures, &out_dir)?;
            (toolkit_release(&nvcc)?, architectures.iter().map(|sm| format!("sm_{sm}")).collect())
        }
        None => {
            println!("cargo::warning=no nvcc: building for the CPU only (run `make setup`, or set NVCC)");
            (String::new(), Vec::new())
        }
    };
    println!("cargo::rustc-env=REID_BUILT_TOOLKIT={toolkit}");
    println!("cargo::rustc-env=REID_BUILT_ARCHITECTURES={}", architectures.join(" "));
    Ok(())
}

fn fatbin(out_dir: &Path, code_path: &str) -> PathBuf {
    out_dir.join(code_path).with_extension("fatbin")
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The user's own toolkit comes first: it is the one that matches their driver.
fn find_nvcc() -> Option<PathBuf> {
    if let Some(chosen) = setting("NVCC") {
        return (chosen != "none").then(|| chosen.into());
    }
    let homes =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(setting).map(|home| Path::new(&home).join("bin/nvcc"));
    let mut candidates = homes.chain(["nvcc", "/usr/local/cuda/bin/nvcc", LOCAL_NVCC].map(PathBuf::from));
    candidates.find(|nvcc| Command::new(nvcc).arg("--version").output().is_ok())
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|cause| format!("cannot run {:?}: {cause}", command.get_program()))?;
    if !output.status.success() {
        eprintln!("{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
        return Err("nvcc failed; set NVCC=none to build for the CPU only".into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn toolkit_release(nvcc: &Path) -> Result<String> {
    let version = run(Command::new(nvcc).arg("--version"))?;
    let release = version.split("release ").nth(1).and_then(|rest| rest.split(',').next());
    Ok(release.ok_or("`nvcc --version` names no release")?.to_owned())
}

/// Every architecture that this toolkit knows, unless `REID_CUDA_ARCHS` narrows the list.
fn architectures(nvcc: &Path) -> Result<Vec<u32>> {
    let listed = run(Command::new(nvcc).arg("--list-gpu-code"))?;
    let shipped = CODE_PATHS.iter().flat_map(|(.., gpus)| gpus.iter().copied());
    let mut possible: Vec<u32> =
        shipped.filter(|sm| listed.lines().any(|line| line.trim() == format!("sm_{sm}"))).collect();
    possible.sort_unstable();
    let Some(wanted) = setting("REID_CUDA_ARCHS") else { return Ok(possible) };
    let choose = |word: &str| {
        let known = word.trim().parse().ok().filter(|sm| possible.contains(sm));
        known.ok_or_else(|| format!("REID_CUDA_ARCHS has {word:?}; give some of {possible:?}, with commas").into())
    };
    wanted.split(',').map(choose).collect()
}

fn compile(nvcc: &Path, architectures: &[u32], out_dir: &Path) -> Result<()> {
    let mut includes = Vec::new();
    for entry in fs::read_dir("kernels")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".cu") {
            includes.push(format!("#include \"{name}\"\n"));
        }
    }
    includes.sort();
    let unit = out_dir.join("kernels.cu");
    fs::write(&unit, includes.concat())?;

    let mut flags =
        vec!["--fatbin", "-std=c++17", "-O3", "-lineinfo", "--threads=0", "-Xfatbin=-compress-all", "-Ikernels"];
    if setting("REID_CUDA_STRICT").is_some() {
        flags.extend([
            "--Werror=all-warnings",
            "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",
        ]);
    }
    let compile_path = |(name, ptx, gpus): (&str, &str, &[u32])| {
        let suffix = ptx.trim_start_matches(char::is_numeric);
        let cubins: Vec<_> =
            gpus.iter().filter(|sm| architectures.contains(sm)).map(|sm| format!("sm_{sm}{suffix}")).collect();
        if cubins.is_empty() {
            return Ok(());
        }
        let targets = format!("-gencode=arch=compute_{ptx},code=[compute_{ptx},{}]", cubins.join(","));
        run(Command::new(nvcc).args(&flags).arg(targets).arg(&unit).arg("-o").arg(fatbin(out_dir, name))).map(drop)
    };
    std::thread::scope(|scope| {
        let compilers = CODE_PATHS.map(|path| scope.spawn(move || compile_path(path)));
        compilers.into_iter().try_for_each(|compiler| compiler.join().map_err(|_| "a compiler's thread panicked")?)
    })
}
