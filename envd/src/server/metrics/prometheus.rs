//! A sample, as a page for Prometheus.

use eip_spec::types::DeviceMetricsResult;

use super::series::Series;

pub(super) fn page(report: &DeviceMetricsResult, series: &Series) -> String {
    let generation = report.generation.to_string();
    let own = [("device_id", &*report.device_id), ("generation", &generation)];
    let mut page = String::new();
    for (name, points) in &series.families {
        let points = points.iter().map(|(labels, value)| {
            let labels = labels.iter().map(|(label, text)| (&**label, &**text));
            (own.into_iter().chain(labels), *value)
        });
        eip_serving::prometheus::write(&mut page, name, points);
    }
    page
}

#[cfg(test)]
mod tests {
    use eip_spec::types::XDeviceCgroupResult;
    use serde_json::json;

    use super::*;

    fn page_of(age_ms: u64) -> String {
        let sample = json!({
            "sequence": 4, "sampled_at": "1970-01-01T00:01:00Z", "sample_age_ms": age_ms, "collection_duration_ms": 2,
            "system": { "cpu_busy_percent": 25.0, "logical_cpu_count": 2 },
            "disks": { "truncated": false, "devices": { "vda": { "identity": "8:0", "read_time_ms": 1500 } } },
        });
        let report = serde_json::from_value(json!({ "device_id": "a\"b", "generation": 7, "sample_interval_ms": 1000, "sample": sample })).unwrap();
        let own = XDeviceCgroupResult::new(Some(64), None, Some(0.5), Some(2_000_000), None, None);
        page(&report, &Series::of(&report, Some(&own)))
    }

    #[test]
    fn units_are_converted_and_a_stale_sample_gives_only_its_status() {
        let fresh = page_of(2000).replace(r#"device_id="a\"b",generation="7""#, "");
        for line in [
            "# TYPE envd_system_cpu_busy_ratio gauge\nenvd_system_cpu_busy_ratio{} 0.25\n",
            "envd_container_memory_limit_bytes{} 64\n",
            "envd_container_cpu_used_seconds_total{} 2\n",
            "envd_system_logical_cpus{} 2\n",
            "envd_sample_timestamp_seconds{} 60\n",
            "counter\nenvd_disk_read_time_seconds_total{,disk=\"vda\",identity=\"8:0\"} 1.5\n",
        ] {
            assert!(fresh.contains(line), "{line} is not in {fresh}");
        }
        assert!(
            page_of(2001).contains("envd_sample_age_seconds")
                && !page_of(2001).contains("envd_system")
        );
    }
}
