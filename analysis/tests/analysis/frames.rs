//! Frame names and categories. The names are as compilers and profilers write them.

use fleetcap_analysis::{Category, Category::*, Options, analyse_with_options};

use crate::support::*;

fn classify_frame(name: &str, app_code: &[&str]) -> (String, Category) {
    let directory = TestDirectory::new();
    let input = directory.write_input("a.folded", format!("{name} 1\n"));
    let app_code = app_code.iter().map(|&glob| glob.to_owned()).collect();
    let report = analyse_with_options(&[input], &Options { app_code, ..Options::default() });
    let function = report.unwrap().functions.remove(0);
    (function.name, function.category)
}

#[test]
fn generated_names_map_to_source_methods() {
    for (name, expected) in [
        ("Shop.Cart+<CheckoutAsync>d__12.MoveNext", "Shop.Cart.CheckoutAsync"),
        ("Shop.Cart+<>c__DisplayClass3_0.<Total>b__0", "Shop.Cart.Total"),
        ("Shop.Cart+<>c+<<Total>b__4_1>d.MoveNext", "Shop.Cart.Total"),
        ("Shop.Cart.<Total>g__Round|4_0", "Shop.Cart.Total.Round"),
        ("Shop.Cache`2[System.__Canon,System.Int32].Get", "Shop.Cache.Get"),
        ("Shop.Cache`1+<Load>d__2[System.__Canon].MoveNext", "Shop.Cache.Load"),
        ("Program.<<Main>$>g__Render|0_2", "Program.Render"),
        ("Program+<>c.<<Main>$>b__0_7", "Program.Main.lambda7"),
        ("Program+<<Main>$>d__0.MoveNext", "Program.Main"),
        ("Program+<>c.<Main>b__0_1", "Program.Main.lambda1"),
        ("com.shop.App.lambda$main$2", "com.shop.App.main.lambda2"),
        ("Program.<Main>$", "Program.Main"),
        ("com.shop.Cart.lambda$total$3", "com.shop.Cart.total"),
        ("com.shop.Cart.<init>", "com.shop.Cart.<init>"),
        ("com.shop.Cart$$Lambda$14/0x0000000800c0b000.run", "com.shop.Cart$$Lambda.run"),
        ("shop/cart.Sum[...]", "shop/cart.Sum"),
        ("std::vector<int>::push_back", "std::vector<int>::push_back"),
    ] {
        assert_eq!(classify_frame(name, &[]).0, expected);
    }
}

#[test]
fn frames_are_classified_by_namespace() {
    for (name, expected) in [
        ("Shop.Cart.Total", Application),
        ("Microsoft.eShopWeb.Basket.Total", Application),
        ("Systematic.Cart.Total", Application),
        ("System.Linq.Enumerable.Sum", Runtime),
        ("Newtonsoft.Json.JsonConvert.SerializeObject", Library),
        ("java/util/HashMap.get", Runtime),
        ("io.netty.channel.DefaultChannelPipeline.read", Library),
        ("io.acme.billing.Invoice.post", Application),
        ("runtime.mallocgc", Runtime),
        ("net/http.(*conn).serve", Library),
        ("github.com/acme/shop/cart.Total", Application),
        ("total (shop/cart.py:12)", Application),
        ("dumps (/usr/lib/python3.11/json/__init__.py:231)", Runtime),
        ("wsgi_app (flask/app.py:1)", Library),
        ("tokio::runtime::park::Inner::park", Library),
        ("memcpy", Runtime),
        ("shop::Cart::total", Application),
        ("do_syscall_64_[k]", Kernel),
    ] {
        assert_eq!(classify_frame(name, &[]).1, expected, "{name}");
    }
}

#[test]
fn app_code_globs_override_default_categories() {
    assert_eq!(classify_frame("System.Shop.Total", &["System.Shop.*"]).1, Application);
    assert_eq!(classify_frame("Vendor.Pdf.Render", &["Shop.*"]).1, Library);
    assert_eq!(classify_frame("Vendor.Pdf.Render", &["!Vendor.*"]).1, Library);
    assert_eq!(classify_frame("Shop.Cart.Total", &["!Vendor.*"]).1, Application);
}
