//! The detectors' rules at their boundaries, on written files. `scripts/bench incidents` tests them
//! on real services.

use fleetcap_analysis::{FindingKind, Input, Report, Severity, analyse};
use serde_json::{Value, json};

use crate::support::{trace::*, *};

const HOST_COUNT: usize = 4;
const HANDLER: &str = "net/http.HandlerFunc.ServeHTTP";

/// Analyses a fleet whose host `web-N` has the observations `build_records(N)`.
fn analyse_observations(host_count: usize, build_records: impl Fn(usize) -> Vec<Value>) -> Report {
    let directory = TestDirectory::new();
    let write_input = |index| {
        let identity = json!({"type": "process", "pid": 7, "namespace_pid": 7, "name": "shop", "listen_ports": [80]});
        let lines = [identity].into_iter().chain(build_records(index));
        let content: String = lines.map(|record| format!("{record}\n")).collect();
        let input = directory.write_input(&format!("{index}/observations-001.jsonl"), content);
        assign_host(&format!("web-{index}"), &input)
    };
    analyse(&(0..host_count).map(write_input).collect::<Vec<_>>()).unwrap()
}

fn analyse_stacks(build_stacks: impl Fn(usize) -> String) -> Report {
    let directory = TestDirectory::new();
    let write_input =
        |index| directory.write_input(&format!("web-{index}.folded"), build_stacks(index));
    analyse(&(0..HOST_COUNT).map(write_input).collect::<Vec<Input>>()).unwrap()
}

fn build_thread(id: u64, state: &str, functions: &[&str]) -> Value {
    let frames: Vec<_> = functions.iter().map(|function| json!({"function": function})).collect();
    json!({"id": id, "state": state, "frames": frames})
}

fn build_dumps(build_threads: impl Fn(u64) -> Vec<Value>) -> Vec<Value> {
    let build_dump = |index| json!({"type": "thread_dump", "time_ms": index * 2000, "pid": 7, "threads": build_threads(index)});
    (0..5).map(build_dump).collect()
}

fn build_memory_usage(get_megabytes: impl Fn(u64) -> u64) -> Vec<Value> {
    let build_usage = |second: u64| json!({"type": "usage", "time_ms": second * 1000, "pid": 7, "anonymous_bytes": get_megabytes(second) << 20});
    (0..15).map(build_usage).collect()
}

#[track_caller]
fn assert_first_finding(
    report: &Report,
    kind: FindingKind,
    hosts: &[&str],
    function: Option<&str>,
) {
    let first = &report.findings[0];
    assert!(first.severity > Severity::Info, "{:#?}", report.findings);
    assert_eq!((first.kind, first.function.as_deref()), (kind, function), "{:#?}", report.findings);
    assert_eq!(first.hosts, hosts);
    assert!(!report.findings.iter().any(|finding| finding.text.contains("stands out")));
}

#[track_caller]
fn assert_no_fault(report: &Report) {
    assert!(!report.has_faults(), "{:#?}", report.findings);
}

#[test]
fn cpu_regression_names_application_frame_and_leaf() {
    let report = analyse_stacks(|index| {
        let count = if index == 2 { 900 } else { 20 };
        format!("Shop.Run;Shop.Render 500\nShop.Run;Shop.Discount;System.Regex.IsMatch {count}\n")
    });
    assert_first_finding(&report, FindingKind::Cpu, &["web-2"], Some("Shop.Discount"));
    assert_any_contains(&report.findings[..1], "Shop.Discount (in System.Regex.IsMatch)");
}

#[test]
fn unequal_load_is_no_fault_and_hottest_function_is_named() {
    let report = analyse_stacks(|index| {
        let load = 1 + 3 * index;
        format!("Shop.Render {}\nShop.Discount {}\n", 300 * load, 100 * load)
    });
    assert_no_fault(&report);
    assert_eq!(report.findings[0].function.as_deref(), Some("Shop.Render"));
}

#[test]
fn hottest_function_omits_hosts_that_hardly_run_it() {
    let report = analyse_stacks(|index| {
        format!("Shop.Run;Shop.Render {}\n", if index == 2 { 200 } else { 1 })
    });
    assert_no_fault(&report);
    assert_eq!(report.findings[0].function.as_deref(), Some("Shop.Render"));
    assert_eq!(report.findings[0].hosts, ["web-2"]);
}

#[test]
fn waiters_that_take_turns_are_contention_and_waiters_that_stay_are_deadlock() {
    let analyse_waiters = |get_first_id: fn(u64) -> u64| {
        analyse_observations(1, |_| {
            build_dumps(|index| {
                let ids = get_first_id(index)..get_first_id(index) + 6;
                ids.map(|id| {
                    build_thread(id, "lock", &["sync.(*Mutex).Lock", "main.post", HANDLER])
                })
                .collect()
            })
        })
    };
    assert_first_finding(
        &analyse_waiters(|index| index),
        FindingKind::LockContention,
        &["web-0"],
        Some("main.post"),
    );
    assert_first_finding(
        &analyse_waiters(|_| 1),
        FindingKind::Deadlock,
        &["web-0"],
        Some("main.post"),
    );
}

#[test]
fn one_wake_up_among_stuck_threads_is_still_deadlock() {
    let report = analyse_observations(1, |_| {
        build_dumps(|index| {
            let build_waiter = |id| {
                let mut thread = build_thread(id, "lock", &["main.post", HANDLER]);
                thread["cpu_ns"] = json!(if id == 1 && index > 0 { 400_000 } else { 0 });
                thread
            };
            (1..7).map(build_waiter).collect()
        })
    });
    assert_first_finding(&report, FindingKind::Deadlock, &["web-0"], Some("main.post"));
}

#[test]
fn lock_cycle_in_one_dump_names_both_functions() {
    let report = analyse_observations(1, |_| {
        let threads = [(1, 2, "Bank.debit"), (2, 3, "Bank.credit"), (3, 2, "Bank.audit")].map(|(id, holder, function)| {
            json!({"id": id, "state": "lock", "blocked_by": holder, "frames": [{"function": function}]})
        });
        vec![json!({"type": "thread_dump", "time_ms": 1, "pid": 7, "threads": threads})]
    });
    assert_first_finding(&report, FindingKind::Deadlock, &["web-0"], Some("Bank.audit"));
    assert_any_contains(&report.findings[..1], "in Bank.audit and Bank.credit.");
}

#[test]
fn idle_workers_are_no_fault() {
    let report = analyse_observations(HOST_COUNT, |_| {
        build_dumps(|_| {
            let workers =
                (2..20).map(|id| build_thread(id, "wait", &["runtime.chanrecv", "main.consume"]));
            let signal =
                build_thread(20, "lock", &["System.Threading.SemaphoreSlim.Wait", "Shop.Flush"]);
            workers.chain([signal, build_thread(1, "join", &["Program.Main"])]).collect()
        })
    });
    assert_no_fault(&report);
    assert_eq!(report.thread_groups[0].thread_count, 18 * HOST_COUNT as u64);
}

#[test]
fn steady_growth_is_leak_and_single_step_or_sawtooth_is_not() {
    let analyse_growth = |get_megabytes: fn(u64) -> u64| {
        analyse_observations(HOST_COUNT, |index| {
            build_memory_usage(|second| 100 + if index == 1 { get_megabytes(second) } else { 0 })
        })
    };
    let report = analyse_growth(|second| 2 * second);
    assert_first_finding(&report, FindingKind::NativeMemory, &["web-1"], None);
    assert_any_contains(&report.findings[..1], "native");
    assert_no_fault(&analyse_growth(|second| if second > 6 { 200 } else { 0 }));
    assert_no_fault(&analyse_growth(|second| 50 * (second % 3)));
}

#[test]
fn crash_ranks_first_and_requested_exit_is_info() {
    let analyse_exit = |status: Value| {
        analyse_observations(HOST_COUNT, |index| {
            let mut exit = json!({"type": "exit", "time_ms": 15_000, "pid": 7});
            exit.as_object_mut().unwrap().extend(status.as_object().unwrap().clone());
            build_memory_usage(|_| 100).into_iter().chain((index == 3).then_some(exit)).collect()
        })
    };
    let frames = [json!({"function": "System.Int32.Parse"}), json!({"function": "Shop.Import"})];
    let report = analyse_exit(
        json!({"signal": 6, "fatal_error": {"type_name": "System.FormatException", "frames": frames}}),
    );
    assert_first_finding(&report, FindingKind::Crash, &["web-3"], Some("Shop.Import"));
    assert_eq!(report.findings[0].subject.as_deref(), Some("System.FormatException"));
    assert_any_contains(&report.findings[..1], "SIGABRT");
    assert_any_contains(
        &analyse_exit(json!({"signal": 9, "is_oom_kill": true})).findings[..1],
        "OOM killer",
    );
    assert_no_fault(&analyse_exit(json!({"code": 0})));
    assert_no_fault(&analyse_exit(json!({"signal": 15})));
    assert_no_fault(&analyse_exit(json!({"code": 130})));
}

#[test]
fn exception_constructor_is_not_responsible_frame() {
    let report = analyse_stacks(|_| "shop.Cart.pay;shop.DeclinedException.<init> 900\n".to_owned());
    assert_eq!(report.findings[0].function.as_deref(), Some("shop.Cart.pay"));
}

/// Returns dumps in which `thread_count` different threads have `state` and `functions`.
fn build_moving_dumps(thread_count: u64, state: &str, functions: &[&str]) -> Vec<Value> {
    build_dumps(|index| {
        (0..thread_count).map(|id| build_thread(100 * index + id, state, functions)).collect()
    })
}

#[test]
fn handler_that_waits_for_its_own_goroutines_is_no_fault() {
    let functions = ["sync.(*WaitGroup).Wait", "main.search", HANDLER];
    assert_no_fault(&analyse_observations(HOST_COUNT, |_| {
        build_moving_dumps(3, "join", &functions)
    }));
}

#[test]
fn one_request_in_io_on_busier_host_is_no_fault() {
    assert_no_fault(&analyse_observations(HOST_COUNT, |index| {
        build_moving_dumps((index == 1).into(), "io", &["syscall.read", "main.load", HANDLER])
    }));
}

#[test]
fn sleep_in_continuation_is_blocking() {
    let functions = [
        "System.Threading.Thread.Sleep",
        "Shop.Retry",
        "System.Threading.ThreadPoolWorkQueue.Dispatch",
    ];
    let report = analyse_observations(HOST_COUNT, |index| {
        build_moving_dumps(if index == 1 { 5 } else { 0 }, "sleep", &functions)
    });
    assert_first_finding(&report, FindingKind::Blocking, &["web-1"], Some("Shop.Retry"));
}

#[test]
fn slow_call_to_own_port_ranks_below_its_cause() {
    let analyse_calls = |endpoint: &str| {
        analyse_observations(HOST_COUNT, |index| {
            let durations_ms = vec![if index == 1 { 900 } else { 5 }; 50];
            let calls = json!({"type": "outbound_calls", "time_ms": 14_000, "pid": 7, "endpoint": endpoint, "finished_ms": durations_ms});
            let usage = build_memory_usage(|second| 100 + if index == 1 { 2 * second } else { 0 });
            usage.into_iter().chain([calls]).collect()
        })
    };
    assert_first_finding(&analyse_calls("127.0.0.1:81"), FindingKind::Dependency, &["web-1"], None);
    assert_first_finding(
        &analyse_calls("127.0.0.1:80"),
        FindingKind::NativeMemory,
        &["web-1"],
        None,
    );
}

fn build_cpu_usage(pid: u32, cores: f64) -> Vec<Value> {
    let build_usage = |second: u64| json!({"type": "usage", "time_ms": second * 1000, "pid": pid, "cpu_ns": (second as f64 * cores * 1e9) as u64});
    (0..15).map(build_usage).collect()
}

#[test]
fn busy_process_on_saturated_host_competes_only_with_neighbor_that_runs() {
    let analyse_host = |neighbor_cores| {
        analyse_observations(1, |_| {
            let batch = json!({"type": "process", "pid": 8, "namespace_pid": 8, "name": "batch"});
            let build_host_usage = |second: u64| json!({"type": "host_usage", "time_ms": second * 1000, "cores": 2.0, "busy_ns": second * 2_000_000_000});
            let host_usage = (0..15).map(build_host_usage).collect();
            [vec![batch], host_usage, build_cpu_usage(8, 1.8), build_cpu_usage(7, neighbor_cores)]
                .concat()
        })
    };
    assert_first_finding(&analyse_host(0.1), FindingKind::Cpu, &["web-0"], None);
    assert_no_fault(&analyse_host(0.0));
}

#[test]
fn goroutines_that_serve_new_requests_are_not_stuck() {
    let analyse_handlers = |get_request_hash: fn(u64) -> u64| {
        let build_handler = |id, dump_index| {
            let mut thread = build_thread(id, "sleep", &["time.Sleep", "main.load", HANDLER]);
            thread["request_hash"] = get_request_hash(dump_index).into();
            thread
        };
        let dumps = build_dumps(|index| (0..4).map(|id| build_handler(id, index)).collect());
        analyse_observations(1, |_| [dumps.clone(), build_cpu_usage(7, 0.005)].concat())
    };
    assert_no_fault(&analyse_handlers(|index| index));
    assert_first_finding(
        &analyse_handlers(|_| 1),
        FindingKind::Deadlock,
        &["web-0"],
        Some("main.load"),
    );
}

#[test]
fn fixed_pool_that_has_stopped_working_is_hung() {
    let report = analyse_observations(HOST_COUNT, |index| {
        let functions = ["runtime.chansend", "main.publish", "main.work"];
        let thread_count = if index == 1 { 4 } else { 0 };
        let dumps = build_dumps(|_| {
            (0..thread_count).map(|id| build_thread(id, "wait", &functions)).collect()
        });
        [dumps, build_cpu_usage(7, if index == 1 { 0.001 } else { 0.3 })].concat()
    });
    assert_first_finding(&report, FindingKind::Deadlock, &["web-1"], Some("main.publish"));
}

#[test]
fn many_requests_in_io_are_a_fault_only_if_each_wait_is_long() {
    let analyse_fleet = |cores| {
        let dumps = build_moving_dumps(16, "io", &["syscall.read", "main.load", HANDLER]);
        analyse_observations(2, |_| [dumps.clone(), build_cpu_usage(7, cores)].concat())
    };
    assert_no_fault(&analyse_fleet(0.2));
    assert_first_finding(
        &analyse_fleet(0.01),
        FindingKind::Blocking,
        &["web-0", "web-1"],
        Some("main.load"),
    );
}

#[test]
fn slow_calls_of_one_client_are_no_long_poll_if_a_request_waits_for_them() {
    let analyse_calls = |caller: &str| {
        let calls = json!({"type": "outbound_calls", "time_ms": 14_000, "pid": 7, "endpoint": "10.0.0.9:5432", "finished_ms": vec![500; 28]});
        let dumps = build_moving_dumps(1, "io", &["syscall.read", "main.load", caller]);
        analyse_observations(1, |_| {
            [vec![calls.clone()], dumps.clone(), build_cpu_usage(7, 0.02)].concat()
        })
    };
    assert_no_fault(&analyse_calls("main.watch"));
    assert_first_finding(&analyse_calls(HANDLER), FindingKind::Dependency, &["web-0"], None);
}

#[test]
fn slow_calls_of_local_proxy_rank_below_their_cause() {
    let report = analyse_observations(HOST_COUNT, |index| {
        let durations_ms = vec![if index == 1 { 900 } else { 5 }; 50];
        let proxy = vec![
            json!({"type": "process", "pid": 8, "namespace_pid": 8, "name": "proxy"}),
            json!({"type": "outbound_calls", "time_ms": 14_000, "pid": 8, "endpoint": "127.0.0.1:80", "finished_ms": durations_ms}),
        ];
        let usage = build_memory_usage(|second| 100 + if index == 1 { 2 * second } else { 0 });
        [proxy, build_cpu_usage(8, 0.01), usage].concat()
    });
    assert_first_finding(&report, FindingKind::NativeMemory, &["web-1"], None);
    assert_eq!(report.findings[1].kind, FindingKind::Dependency);
}

#[test]
fn lock_waits_of_process_that_waits_longer_for_a_core_rank_below_other_findings() {
    let analyse_waiters = |run_queue_length: u64| {
        analyse_observations(HOST_COUNT, |index| {
            let (is_faulty, functions) = (index == 1, ["sync.(*Mutex).Lock", "main.post", HANDLER]);
            let mut usage =
                build_memory_usage(|second| 100 + if is_faulty { 2 * second } else { 0 });
            for (second, record) in (0..).zip(&mut usage) {
                record["run_queue_ns"] = (second * run_queue_length * 1_000_000_000).into();
            }
            [usage, build_moving_dumps(if is_faulty { 2 } else { 0 }, "lock", &functions)].concat()
        })
    };
    assert_eq!(analyse_waiters(0).findings[0].kind, FindingKind::LockContention);
    assert_eq!(analyse_waiters(5).findings[0].kind, FindingKind::NativeMemory);
}

#[test]
fn growing_heap_goal_of_single_go_process_is_leak() {
    let report = analyse_observations(1, |_| {
        let build_heap = |second: u64| {
            let live_bytes = (20 + 2 * second) << 20;
            json!({"type": "heap", "time_ms": second * 1000, "pid": 7, "used_bytes": live_bytes * 3 / 2, "goal_bytes": 2 * live_bytes, "collection_count": 1})
        };
        (1..15).map(build_heap).collect()
    });
    assert_first_finding(&report, FindingKind::MemoryLeak, &["web-0"], None);
}

/// Analyses a .NET fleet. `write_step` writes each 100 ms of 14 s, and `web-1` is faulty.
fn analyse_traces(
    write_step: impl Fn(&mut TraceWriter, bool),
    build_records: impl Fn(bool) -> Vec<Value>,
) -> Report {
    let directory = TestDirectory::new();
    let write_inputs = |index| {
        let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
        for step in 0..140 {
            (trace.now_us, trace.activity) = (u64::from(step) * 100_000, step + 1);
            write_step(&mut trace, index == 1);
        }
        let lines = build_records(index == 1).into_iter().map(|record| format!("{record}\n"));
        let observations = lines.collect::<String>().into_bytes();
        [("trace-001.nettrace", trace.finish(8)), ("observations-001.jsonl", observations)].map(
            |(name, content)| {
                let input = directory.write_input(&format!("{index}/{name}"), content);
                assign_host(&format!("web-{index}"), &input)
            },
        )
    };
    analyse(&(0..HOST_COUNT).flat_map(write_inputs).collect::<Vec<_>>()).unwrap()
}

#[test]
fn lock_that_usually_has_a_waiter_is_the_cause_of_much_longer_requests() {
    let write_step = |trace: &mut TraceWriter, is_faulty| {
        let route = [encode_utf16("GET"), encode_utf16("/prices")].concat();
        trace.write_event(ASP_NET_PROVIDER, 3, &[], &route);
        trace.write_event(RUNTIME_PROVIDER, 81, &["App.Convert"], &[0; 3]);
        trace.now_us += if is_faulty { 70_000 } else { 100 };
        trace.write_event(RUNTIME_PROVIDER, 91, &[], &[0; 11]);
        trace.now_us += if is_faulty { 900_000 } else { 5000 };
        trace.write_event(ASP_NET_PROVIDER, 4, &[], &[]);
    };
    let report = analyse_traces(write_step, |_| build_cpu_usage(7, 0.1));
    assert_first_finding(&report, FindingKind::LockContention, &["web-1"], Some("App.Convert"));
}

#[test]
fn exceptions_that_delay_calls_through_cpu_time_rank_first() {
    let write_step = |trace: &mut TraceWriter, is_faulty| {
        (0..20).for_each(|_| trace.write_sample(&["App.Main", "App.Render"], true));
        trace.write_exception(&["App.Main", "App.Pay"], "App.Declined");
        for _ in 0..if is_faulty { 30 } else { 0 } {
            trace.write_sample(&["App.Main", "App.Parse"], true);
            trace.write_exception(&["App.Main", "App.Parse"], "System.FormatException");
        }
    };
    let report = analyse_traces(write_step, |is_faulty| {
        let durations_ms = vec![if is_faulty { 90 } else { 5 }; 140];
        let calls = json!({"type": "outbound_calls", "time_ms": 14_000, "pid": 7, "endpoint": "10.0.0.9:80", "finished_ms": durations_ms});
        [vec![calls], build_cpu_usage(7, if is_faulty { 1.0 } else { 0.4 })].concat()
    });
    assert_first_finding(&report, FindingKind::Exceptions, &["web-1"], Some("App.Parse"));
    let kinds: Vec<_> = report.findings[1..3].iter().map(|finding| finding.kind).collect();
    assert_eq!(kinds, [FindingKind::Cpu, FindingKind::Dependency], "{:#?}", report.findings);
    assert!(!report.findings[0].next_step.as_ref().unwrap().contains("finding above"));
}

fn write_allocation_tick(trace: &mut TraceWriter, function: &str, bytes: u64) {
    let payload = [vec![0; 10], encode_u64s([bytes, 0]), encode_utf16("System.Byte[]")].concat();
    trace.write_event(RUNTIME_PROVIDER, 10, &["App.Main", function], &payload);
}

#[test]
fn slow_growth_is_leak_only_if_many_samples_of_an_unusual_function_match_it() {
    // The heap is collected twice. `App.Remember` has a sample in every `period` steps.
    let analyse_growth = |bytes_per_step: u64, period: u64, is_on_all_hosts: bool| {
        let write_step = |trace: &mut TraceWriter, is_faulty: bool| {
            let step = trace.now_us / 100_000;
            (0..3).for_each(|_| write_allocation_tick(trace, "App.Render", 100_000));
            if step.is_multiple_of(period) && (is_faulty || is_on_all_hosts) {
                write_allocation_tick(trace, "App.Remember", 15_000 * period);
            }
            if step % 80 == 30 {
                let heap_bytes = 9_000_000 + step * if is_faulty { bytes_per_step } else { 500 };
                trace.write_event(
                    RUNTIME_PROVIDER,
                    4,
                    &[],
                    &encode_u64s([0, 0, heap_bytes, 0, 0, 0, 0, 0]),
                );
            }
        };
        analyse_traces(write_step, |_| build_cpu_usage(7, 0.1))
    };
    let report = analyse_growth(15_000, 7, false);
    assert_first_finding(&report, FindingKind::MemoryLeak, &["web-1"], Some("App.Remember"));
    assert_any_contains(&report.findings[..1], "dotnet-heap");
    assert_no_fault(&analyse_growth(500, 7, false));
    assert_no_fault(&analyse_growth(60_000, 7, false));
    assert_no_fault(&analyse_growth(15_000, 7, true));
    assert_no_fault(&analyse_growth(15_000, 140, false));
}

#[test]
fn npgsql_commands_have_the_address_of_the_only_matching_polled_server() {
    let analyse_servers = |servers: &[(&str, u64)]| {
        let write_step = |trace: &mut TraceWriter, is_faulty| {
            trace.write_event("Npgsql.Sql", 3, &[], &encode_utf16(""));
            trace.now_us += if is_faulty { 90_000 } else { 2000 };
            trace.write_event("Npgsql.Sql", 4, &[], &[]);
        };
        let report = analyse_traces(write_step, |is_faulty| {
            let build_calls = |&(endpoint, faulty_ms): &(&str, u64)| {
                let durations_ms = vec![if is_faulty { faulty_ms } else { 2 }; 130];
                json!({"type": "outbound_calls", "time_ms": 14_000, "pid": 7, "endpoint": endpoint, "finished_ms": durations_ms})
            };
            let identity = json!({"type": "process", "pid": 7, "namespace_pid": 7, "name": "shop"});
            [identity].into_iter().chain(servers.iter().map(build_calls)).collect()
        });
        assert_first_finding(&report, FindingKind::Dependency, &["web-1"], None);
        let mut findings = report.findings.into_iter();
        findings.find(|finding| finding.text.contains("database calls")).unwrap().subject.unwrap()
    };
    assert_eq!(analyse_servers(&[("10.0.0.8:6379", 2), ("10.0.0.9:6432", 88)]), "10.0.0.9:6432");
    assert_eq!(analyse_servers(&[("10.0.0.8:6379", 88), ("10.0.0.9:5432", 88)]), "10.0.0.9:5432");
    assert_eq!(analyse_servers(&[("10.0.0.8:6379", 88), ("10.0.0.9:6432", 88)]), "PostgreSQL");
}

#[test]
fn polled_calls_have_the_traced_host_name_unless_the_port_has_several_servers() {
    let find_subject = |addresses: &[&str]| {
        let write_step = |trace: &mut TraceWriter, _| {
            let server =
                [encode_utf16("https"), encode_utf16("stock"), encode_u32s([443])].concat();
            trace.write_event("System.Net.Http", 1, &[], &server);
            trace.now_us += 1000;
            trace.write_event("System.Net.Http", 2, &[], &encode_u32s([200]));
        };
        let report = analyse_traces(write_step, |is_faulty| {
            let identity = json!({"type": "process", "pid": 7, "namespace_pid": 7, "name": "shop"});
            let build_calls = |(index, address): (usize, &&str)| {
                let durations_ms = vec![if is_faulty && index == 0 { 900 } else { 2 }; 100];
                json!({"type": "outbound_calls", "time_ms": 14_000, "pid": 7, "endpoint": address, "finished_ms": durations_ms})
            };
            [identity].into_iter().chain(addresses.iter().enumerate().map(build_calls)).collect()
        });
        assert_first_finding(&report, FindingKind::Dependency, &["web-1"], None);
        report.findings[0].subject.clone().unwrap()
    };
    assert_eq!(find_subject(&["10.0.0.9:443"]), "stock:443");
    assert_eq!(find_subject(&["10.0.0.9:443", "10.0.0.8:443"]), "10.0.0.9:443");
}

#[test]
fn growth_of_single_host_is_leak_if_it_survives_the_only_collection() {
    // The heap grows by 3 MB a second, and is collected just before `collection_second`.
    let analyse_heap = |collection_second: u64, freed_megabytes: u64| {
        let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
        for second in 0..15 {
            let megabytes =
                50 + 3 * second - if second >= collection_second { freed_megabytes } else { 0 };
            trace.now_us = second * 1_000_000;
            if second == collection_second {
                let sizes = encode_u64s([0, 0, megabytes * 1_000_000, 0, 0, 0, 0, 0]);
                trace.write_event(RUNTIME_PROVIDER, 4, &[], &sizes);
            }
            trace.now_us += 10_000;
            let value = encode_u64s([(megabytes as f64).to_bits()]);
            let counter = [encode_utf16("gc-heap-size"), encode_utf16(""), value].concat();
            trace.write_event("System.Runtime", 1, &[], &counter);
        }
        let directory = TestDirectory::new();
        analyse(&[directory.write_input("web-0.nettrace", trace.finish(8))]).unwrap()
    };
    assert_first_finding(&analyse_heap(9, 4), FindingKind::MemoryLeak, &["web-0"], None);
    assert_no_fault(&analyse_heap(9, 25));
    assert_no_fault(&analyse_heap(1, 4));
    assert_no_fault(&analyse_heap(99, 0));
}
