//! `bench`'s results as tables.

use std::io::{self, Write};

use serde_json::Value;

use crate::terminal::printable;

/// A heading, where its number is in a row, that number's unit, and its decimals.
type Column = (&'static str, &'static str, f64, usize);

const TUNING: &[Column] =
    &[("batch", "/batch", 1.0, 0), ("by rule, ms", "/by_rule_ms", 1.0, 3), ("tuned, ms", "/tuned_ms", 1.0, 3)];
const SPEED: &[Column] = &[
    ("batch", "/batch", 1.0, 0),
    ("calls", "/calls", 1.0, 0),
    ("images/s", "/end_to_end/images_per_second", 1.0, 1),
    ("p50 ms", "/end_to_end/p50_ms", 1.0, 2),
    ("p99 ms", "/end_to_end/p99_ms", 1.0, 2),
    ("net images/s", "/network/images_per_second", 1.0, 1),
    ("net p50 ms", "/network/p50_ms", 1.0, 2),
    ("net p99 ms", "/network/p99_ms", 1.0, 2),
    ("cold start ms", "/cold_start_ms", 1.0, 0),
    ("host MB", "/peak_host_bytes", 1e6, 0),
    ("GPU MB", "/device_bytes", 1e6, 0),
];
const STEPS: &[Column] = &[
    ("ms", "/ms", 1.0, 3),
    ("GFLOP/s", "/flops_per_second", 1e9, 1),
    ("% of peak", "/share_of_peak_flops", 0.01, 0),
    ("GB/s", "/bytes_per_second", 1e9, 1),
    ("% of peak", "/share_of_peak_bytes", 0.01, 0),
];

fn text(value: &Value) -> String {
    printable(value.as_str().unwrap_or_default())
}

fn rows(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn print_table(title: &str, columns: &[Column], list: &Value) -> io::Result<()> {
    let line = |cell: &dyn Fn(&Column) -> String| -> String {
        columns.iter().map(|column| format!("  {:>1$}", cell(column), column.0.len().max(8))).collect()
    };
    writeln!(io::stdout(), "\n{title}\n{}", line(&|column| column.0.into()))?;
    rows(list).iter().try_for_each(|row| {
        let numbers = line(&|&(_, place, unit, decimals)| {
            row.pointer(place)
                .and_then(Value::as_f64)
                .map_or("-".into(), |number| format!("{:.decimals$}", number / unit))
        });
        let label = format!("{:14}  {}", text(&row["operator"]), text(&row["node"]));
        writeln!(io::stdout(), "{}", format!("{numbers}  {label}").trim_end())
    })
}

pub fn print(results: &Value) -> io::Result<()> {
    writeln!(io::stdout(), "{} on {}", text(&results["model"]), text(&results["device"]))?;
    if let Some(tuning) = results.get("tuning") {
        print_table(
            &format!("The network, by the rule and as tuned. The winners are in {}", text(&tuning["cache"])),
            TUNING,
            &tuning["batches"],
        )?;
    }
    for batch in rows(&results["batches"]).iter().filter(|batch| batch.get("steps").is_some()) {
        let [flops, bytes] =
            ["flops_per_second", "bytes_per_second"].map(|rate| batch["peak"][rate].as_f64().unwrap_or(0.0) / 1e9);
        let peaks = format!("The device's measured peaks are {flops:.1} GFLOP/s and {bytes:.1} GB/s");
        print_table(&format!("Each step at batch {}. {peaks}", batch["batch"]), STEPS, &batch["steps"])?;
    }
    print_table("From host pixels to host embeddings, and for the network alone (net)", SPEED, &results["batches"])
}
