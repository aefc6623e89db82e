import { get, request, session } from "../api.js";
import { h, url } from "../dom.js";
import { field, input, notice, sendingForm } from "../parts.js";
import { sentence } from "../words.js";

export async function signInPage(why, signedIn) {
  const { oidc } = await get("/sign-in-methods").catch(() => ({}));
  const href = url("/oidc/login", { page: location.pathname + location.search });
  const onclick = () => void (sessionStorage.isSigningIn = "true");
  const fields = [
    why && notice("warn", sentence(why)),
    oidc && h("a.button.primary", { href, target: "_self", onclick }, "Sign in with single sign-on"),
    h("p", "Run ", h("code", "fleetcap console"), " for a link that signs you in, or paste a token."),
    field("Token", input("token", null, { type: "password", required: true, autofocus: true })),
  ];
  const send = async ({ token = "" }) => {
    session.token = await request("POST", "/session", { body: { token } });
    signedIn();
  };
  return h("div.sign-in",
    h("img", { src: "/console/icon.svg", alt: "" }),
    h("h1", "Sign in"),
    h("section.card.padded", sendingForm("stack", fields, h(oidc ? "button.button" : "button.button.primary", "Sign in"), send)));
}
