//! Webhooks in Slack's format, sent to the strict mock in `slack_mock.py`.

use fleetcap_test_support::*;

use crate::{
    build_webhook_alert, get_source_path, hot_spot::HotSpot, post_alerts, start_alertmanager,
    wait_for_first_alert, wait_for_trigger_run,
};

const ALERT_EVENTS: &str = "events = ['alert.firing']";

struct SlackMock {
    fleet: Fleet,
    _server: Service,
    _port: Port,
}

impl SlackMock {
    /// `config` follows the webhook's settings. The first requests get `error_statuses`.
    fn start(config: &str, error_statuses: &[u16]) -> Option<Self> {
        let (builder, port) = (Fleet::builder()?, Port::reserve());
        let mut command = builder.sandbox.build_command(find_program("python3")?);
        command.arg(get_source_path("automation/slack_mock.py")).arg(port.number.to_string());
        command.args(error_statuses.iter().map(u16::to_string));
        let server = builder.sandbox.start_service("slack", command);
        server.wait_until("the mock listens", || builder.sandbox.path("slack.json").exists());
        let url = format!("http://{port}/services/T000/B000/secret");
        let config = format!("[[webhooks]]\nformat = 'slack'\nurl = '{url}'\n{config}");
        Some(Self { fleet: builder.with_config(&config).start(), _server: server, _port: port })
    }

    /// Returns all requests once there are `count`, and asserts that each is a valid message.
    #[track_caller]
    fn wait_for_requests(&self, count: usize) -> Vec<Value> {
        let requests = wait_for_value(&format!("Slack has {count} requests"), || {
            let requests: Vec<Value> =
                serde_json::from_str(&read_text(self.fleet.path("slack.json"))).unwrap();
            (requests.len() >= count).then_some(requests)
        });
        requests.iter().for_each(|request| assert!(request["violation"].is_null(), "{request:#}"));
        requests
    }

    fn post_alert(&self, name: &str) {
        post_alerts(&self.fleet, &[build_webhook_alert("firing", json!({ "alertname": name }))]);
    }
}

fn list_block_texts(request: &Value) -> Vec<&str> {
    let blocks = as_array(&request["message"]["blocks"]);
    blocks.iter().map(|block| as_text(&block["text"]["text"])).collect()
}

#[test]
fn alert_leads_to_message_that_names_host_and_function() {
    let Some(alertmanager) = find_program("prometheus-alertmanager") else { return };
    let Some(amtool) = find_program("amtool") else { return };
    let trigger = "[[triggers]]\nname = 'slow'\nmatch = 'alertname=Slow'\nrecipe = 'diagnose'\n\
                   on = 'role={role}'\napp = 'catalog'\nfor = '10m'";
    let Some(slack) = SlackMock::start(trigger, &[]) else { return };
    let (fleet, port) = (&slack.fleet, Port::reserve());
    let Some(hot_spot) = HotSpot::start(fleet) else { return };
    let server = start_alertmanager(fleet, &alertmanager, &port);
    server.wait_until("Alertmanager is ready", || {
        matches!(http_get(&format!("http://{port}/-/ready")), Some((200, _)))
    });

    let arguments = format!("--alertmanager.url=http://{port} alert add Slow role=web");
    fleet.build_program_cli(amtool, &arguments).assert_success();
    let trigger_run = wait_for_trigger_run(fleet, &wait_for_first_alert(fleet));
    let job = as_text(&trigger_run["job"]);
    hot_spot.run_workload(job);

    let [request] = &slack.wait_for_requests(1)[..] else { panic!("expected one message") };
    let texts = list_block_texts(request);
    assert_eq!(texts[0], format!("The diagnose job {job} ended: succeeded"));
    for text in [texts[1], as_text(&request["message"]["text"])] {
        assert_contains_all(text, &["[warning] web-2: scan_catalog"]);
        assert!(!text.contains("web-1"), "{text}");
    }
    let link = format!("<https://{}/jobs/{job}|", fleet.api_port);
    assert_contains_all(texts.join("\n"), &["Started by trigger:slow", &link]);
}

#[test]
fn markup_is_escaped_and_long_header_is_truncated_between_entities() {
    let Some(slack) = SlackMock::start(ALERT_EVENTS, &[]) else { return };

    slack.post_alert("<!channel> <https://example.com|a&b>");
    // The limit falls on each of the 5 bytes of `&amp;`.
    (1..=5).for_each(|length| slack.post_alert(&("x".repeat(length) + &"&".repeat(50))));

    let requests = slack.wait_for_requests(6);
    let mut headers: Vec<_> = requests.iter().map(|request| list_block_texts(request)[0]).collect();
    headers.sort();
    let escaped_name = "&lt;!channel&gt; &lt;https://example.com|a&amp;b&gt;";
    assert_eq!(headers[0], format!("The alert {escaped_name} is firing"));
    assert!(headers[1..].iter().all(|header| header.ends_with("&amp;…")), "{headers:?}");
}

#[test]
fn message_is_retried_after_server_error_and_after_retry_after_delay() {
    let Some(slack) = SlackMock::start(ALERT_EVENTS, &[429, 500]) else { return };

    slack.post_alert("Slow");

    let requests = slack.wait_for_requests(3);
    assert!(requests.iter().all(|request| request["message"] == requests[0]["message"]));
    let [first, second] = [0, 1].map(|index| requests[index]["seconds"].as_f64().unwrap());
    assert!(second - first >= 3.0, "Retry-After is 3 s, but the delay was {} s", second - first);
}

#[test]
fn rejected_message_is_dropped_and_delivery_resumes_once_channel_is_unarchived() {
    let Some(slack) = SlackMock::start(ALERT_EVENTS, &[403, 410]) else { return };
    let metric = r#"fleetcap_outbox_attempts_total{kind="webhook",outcome="failed"}"#;

    for (name, failure_count) in [("Prohibited", 1.0), ("Archived", 2.0)] {
        slack.post_alert(name);
        wait_until("the delivery fails", || slack.fleet.get_metric(metric) == Some(failure_count));
    }
    slack.post_alert("Unarchived");

    assert_eq!(
        list_block_texts(&slack.wait_for_requests(3)[2])[0],
        "The alert Unarchived is firing"
    );
    let log = slack.fleet.controller.log();
    assert_contains_all(&log, &["action_prohibited", "channel_is_archived"]);
    assert!(!log.contains("B000/secret"), "{log}");
}
